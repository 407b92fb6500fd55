defaults: [common, _self_, groups]

teacher:
  name: null
  revision: null
  quantization: auto
  replies: auto  # a row's own, and the student's where it has none

train:
  beta: 1.0  # the reverse KL; 0 is the forward one
  max_completion_length: 256

hydra:
  help:
    app_name: distill
    header: Teach a language model the distribution of a larger one (distillation).
    footer: |-
      python -m recipes.distill teacher.name=HuggingFaceTB/SmolLM2-360M-Instruct dataset.path=my_rows.jsonl
      python -m recipes.distill teacher.name=runs/my-large-run teacher.quantization=nf4 dataset.path=my_prompts.csv
