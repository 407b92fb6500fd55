# transformers' default text and vision configs for mistral3 have this model's sizes.
name: &name mistralai/Mistral-Small-3.2-24B-Instruct-2506
shape:
  name: *name
  model_type: mistral3
  tie_word_embeddings: false
