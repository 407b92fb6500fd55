name: &name Qwen/Qwen3.5-35B-A3B
shape:
  name: *name
  model_type: qwen3_5_moe
  text_config:
    max_position_embeddings: 262144
    rope_theta: 10000000
  vision_config:
    out_hidden_size: 2048
