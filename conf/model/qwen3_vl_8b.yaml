name: &name Qwen/Qwen3-VL-8B-Instruct
shape:
  name: *name
  model_type: qwen3_vl
  text_config:
    intermediate_size: 12288
    num_hidden_layers: 36
    num_key_value_heads: 8
    max_position_embeddings: 262144
    rope_theta: 5000000
  vision_config:
    out_hidden_size: 4096
