# The primary config of a project of your own. From the folder above conf/: tunewright sft -cn project
defaults:
  - tunewright  # the defaults of whichever recipe the command names
  - _self_
  - paths: default
  - hydra: default
  - logger: null
  - experiment: null
  - hparams_search: null

task_name: support
seed: 1
tags: [dev]

train:
  seed: ${seed}
