kind: dpo  # prefer the chosen reply to the rejected one
