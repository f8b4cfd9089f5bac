sources:        # one source, set on the command line
  data:         # its name
    path: null  # give it as mixture.sources.data.path=FILE
