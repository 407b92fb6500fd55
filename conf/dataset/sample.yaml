# @package _global_
# The bundled sample is tiny, so it takes small steps at a high rate to show learning in minutes.
dataset:
  eval_fraction: 0.15
default_learning_rate:
  adapter: 5.0e-4
train:
  batch_size: 4
