run:
  dir: ${paths.logs}/${task_name}/runs/${now:%Y-%m-%d_%H-%M-%S}
sweep:
  dir: ${paths.logs}/${task_name}/sweeps/${now:%Y-%m-%d_%H-%M-%S}
  subdir: ${hydra.job.num}
