kind: kto  # raise good replies and lower bad ones, which need not come in pairs
