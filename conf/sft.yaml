defaults: [common, _self_, groups]

train:
  packing: false

hydra:
  help:
    app_name: sft
    header: Fine-tune a language model on examples (SFT).
    footer: |-
      python -m recipes.sft dataset.path=my_rows.jsonl
      python -m recipes.sft model=llama2_7b dataset=dolly parallel=ddp
      python -m recipes.sft -m train.learning_rate=1e-4,2e-4 quantization=none,nf4
      torchrun --nproc-per-node 2 -m recipes.sft dataset.path=my_rows.jsonl
