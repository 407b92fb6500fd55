# What all recipes share. docs/config.md describes every key.

model:
  name: ???
  revision: null
  public_name: null  # what an adapter's config calls a local model, in place of a path
  chat_template: null
  add_tokens: []
  train_end_token: true  # under an adapter, where the model has never learnt the template's
  quantization: none  # what quantization=auto means for this model under an adapter
  shape: null  # lets a preset be planned where its config.json cannot be read
  trust_remote_code: false

dataset:
  path: null  # null is the bundled sample
  mix: []
  revision: null
  subset: null
  data_dir: null
  split: train
  encoding: auto
  separator: auto
  header: auto
  quotes: auto
  sheet: null
  documents: auto
  skip_broken: false
  format: auto
  columns: {}
  ignore_columns: []
  keep: {}
  corrections: null
  explode: null
  prompt: null
  completion: null
  system_prompt: null
  images: auto
  image_root: null
  max_pixels: auto
  train_on: replies
  max_length: auto
  long_replies: drop
  max_prompt_length: null
  max_rows: null
  eval_path: null
  eval_split: null
  eval_rows: null
  eval_fraction: auto
  min_eval_rows: 30  # what eval_fraction=auto holds out of a small file, up to a fifth of it
  stratify: true  # where the replies are classes, the held-out rows cover them all
  eval_overlap: drop
  seed: 0

parallel:
  offload: false
  context: auto
  replicas: auto
  join_timeout: 40
  stall_timeout: 300

precision: auto
devices: auto
hardware: auto
speed: auto
output_dir: null
fresh: false
force: false
resume: null
allow_code: false
checkpoint_minutes: 5
curve_points: auto
final_weights: best
keep_optimizer: false
objective: auto
tags: []
notes: null
needs: {}  # an experiment names here the keys that its user must give

# The rate, the batch and the epochs follow from the recipe's `default_rules`; see docs/defaults.md.
default_learning_rate: {adapter: auto, full: auto}

train:
  batch_size: auto
  micro_batch_size: auto
  learning_rate: auto  # from default_learning_rate
  num_train_epochs: auto
  max_steps: -1
  lr_scheduler_type: cosine
  warmup_steps: 0.03  # below 1, a share of all steps
  optim: adamw_torch_fused
  weight_decay: 0.0
  max_grad_norm: 1.0
  seed: 42
  retain: 0.0
  logging_steps: 1
  eval_strategy: "no"  # held-out rows are scored before and after training in any case, and at curve_points
  eval_steps: null
  save_strategy: steps
  save_steps: 0  # only by the clock, and at the end
  save_total_limit: 2
  report_to: none

# Hooks run in this order.
plugins:
  device: {_target_: plugins.device.DevicePlugin}
  quantization: {_target_: plugins.quantization.QuantizationPlugin}
  adapter: {_target_: plugins.adapter.AdapterPlugin}
  precision: {_target_: plugins.precision.PrecisionPlugin}
  fsdp: {_target_: plugins.parallel.fsdp.FsdpPlugin}
  zero: {_target_: plugins.parallel.zero.ZeroPlugin}
  split: {_target_: plugins.parallel.split.SplitPlugin}
  parallel: {_target_: plugins.parallel.ParallelPlugin}
  speed: {_target_: plugins.speed.SpeedPlugin}

hydra:
  output_subdir: null  # the run's own config.yaml has what Hydra would write there
  job: {chdir: false}
  help:
    template: |-
      ${hydra.help.header}

      Usage: tunewright ${hydra.help.app_name} [FILE.yaml] [GROUP=OPTION ...] [KEY=VALUE ...]

      Groups and their options:
      $APP_CONFIG_GROUPS
      Common keys:
      +experiment=NAME        a whole worked run
      model.name=ID           a hub id, a model folder, or an earlier run's folder
      dataset.path=FILE       a file, folder, glob or hub id
      dataset.prompt=TEXT     built from columns, as in 'Classify: {body}'; dataset.completion likewise
      parallel.offload=true   a sharded layout keeps its shards in host memory
      devices=auto            or a count, or a list of GPUs such as [4,5]
      precision=auto          or bf16, fp16, fp32, fp8
      train.batch_size=auto   or the rows of an optimizer step, over all ranks
      train.NAME=VALUE        any other field of TRL's config, such as learning_rate or max_steps
      resume=DIR              continue a run from its folder alone
      output_dir=DIR          the run folder; by default under runs/
      tags=[A,B] notes=TEXT   your labels for the run

      Flags:
      --cfg job               print every key with its value, and stop
      -m, --multirun          sweep over comma-separated values, ranked by objective=
      -cn NAME, -cd DIR       a primary config of your own; another folder of configs beside conf/
      --hydra-help            Hydra's other flags, and tab completion

      Examples:
      ${hydra.help.footer}
