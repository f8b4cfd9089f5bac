kind: causal  # predict each token of a text or a reply
