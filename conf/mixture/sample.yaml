# @package _global_
# The demo: three small synthetic sources, and training settings sized for them and for a laptop's CPU.
mixture:
  sources:
    logbook:                                      # plain text
      path: ${mixtune.sample:logbook.txt}         # one entry a line
      weight: 1                                   # a quarter of the rows
      holdout: 10                                 # examples kept for evaluation
    sums:                                         # prompts and replies
      path: ${mixtune.sample:sums.jsonl}          # fields: question, answer
      prompt: "{question}"                        # not trained on
      response: "{answer}"                        # trained on
      weight: 1                                   # a quarter of the rows
      holdout: 10                                 # examples kept for evaluation
    tickets:                                      # a classification task
      path: ${mixtune.sample:tickets.csv}         # columns: ticket, team
      system: "Route the ticket: answer billing, delivery or account."  # the instruction
      prompt: "{ticket}"                          # not trained on
      response: "{team}"                          # trained on
      weight: 2                                   # half of the rows
      holdout: 10                                 # examples kept for evaluation
  score:                                          # used unless inference.data is given
    path: ${mixtune.sample:tickets_test.csv}      # complaints that are worded differently
    system: ${mixture.sources.tickets.system}     # as in training
    prompt: "{ticket}"                            # as in training
    label: team                                   # the right answer
train:
  seq_len: 256                                    # the examples are short
  epochs: 1                                       # enough to see it learn
  batch_size: 2                                   # small, so that one epoch has enough steps
  lr: 1.0e-4                                      # high, for a short run
