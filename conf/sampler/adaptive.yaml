kind: adaptive  # a short pilot chooses the shares, aimed at train.eval_sources
