name: &name Qwen/Qwen3.5-9B
shape:
  name: *name
  model_type: qwen3_5
  text_config:
    max_position_embeddings: 262144
    rope_theta: 10000000
  vision_config:
    out_hidden_size: 4096
