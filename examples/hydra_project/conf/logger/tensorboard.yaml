# @package _global_
train:
  report_to: tensorboard
  run_name: ${task_name}
