# Every recipe's groups. They come after its own keys, so that a preset has the last word.
defaults:
  - model: smollm2_135m
  - dataset: null  # `sample` is added when the command names no data, so that its settings reach no other data
  - quantization: auto
  - adapter: lora
  - parallel: auto
  - override hydra/output: none
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
