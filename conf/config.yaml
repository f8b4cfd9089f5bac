# One line per choice; each names a folder beside this file. Your own options come in through --config-dir.
# Every key, with its default, is declared in src/mixtune/config/ and listed in docs/config.md.
defaults:
  - mixtune_schema        # every key and its default
  - _self_                # the Hydra settings below
  - task: run             # what to do
  - objective: causal     # what is minimised
  - model: smollm2_135m   # the model to start from
  - mixture: sample       # the sources
  - sampler: weights      # how often each source is drawn
  - tokenization: auto    # how tokenizing is parallelised
  - adapter: none         # which weights are trained
  - optimizer: adamw      # how they are updated
  - backend: auto         # how the model is spread over devices
  - launcher: local       # where the ranks start
  - inference: local      # where the model is scored
  - tracking: mlflow      # where the run is recorded
  - pipeline: none        # several tasks, each on the model before
  - experiment: none      # a whole recipe; last, so that it wins
  - override hydra/job_logging: disabled    # mixtune prints for itself
  - override hydra/hydra_logging: disabled  # and announces a sweep's jobs

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${mixtune.unique:}        # the run folder; give it again to continue
  sweep:
    dir: outputs/sweep_${now:%Y-%m-%d_%H-%M-%S}_${mixtune.unique:}  # a sweep's folder; give it again to continue
  output_subdir: null     # a refused rerun would overwrite .hydra/; config.yaml is the record
