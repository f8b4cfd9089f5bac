kind: adaptive  # the run chooses the shares, aimed at train.select_by
