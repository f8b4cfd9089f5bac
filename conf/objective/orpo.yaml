kind: orpo  # learn the chosen reply, and raise its odds over the rejected one's
