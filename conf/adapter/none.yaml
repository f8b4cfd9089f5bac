kind: none  # train every weight
