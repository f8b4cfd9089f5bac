# @package _global_
# XLM's multilingual masked LM. Give it a mixture with one source of plain text for each language.
defaults:
  - override /objective: masked
  - override /mixture: none
  - override /sampler: temperature  # small languages are drawn more often than their size gives
  - override /inference: none       # a masked model has no answers to score

model:
  name: FacebookAI/xlm-roberta-base
sampler:
  alpha: 0.5                        # XLM's; XLM-R used 0.3
  batching: homogeneous             # one language a batch
train:
  seq_len: 256                      # tokens a row
  batch_size: 64                    # rows a step
  lr: 5.0e-5
