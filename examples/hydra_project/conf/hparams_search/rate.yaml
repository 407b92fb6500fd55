# @package _global_
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 8
    sampler:
      seed: 0
    params:
      train.learning_rate: tag(log, interval(5e-5, 2e-3))
      adapter.r: choice(8, 16)
