name: &name EleutherAI/gpt-neo-2.7B
shape:
  name: *name
  model_type: gpt_neo
  vocab_size: 50257
  hidden_size: 2560
  num_layers: 32
  num_heads: 20
  attention_types: [[[global, local], 16]]
  max_position_embeddings: 2048
