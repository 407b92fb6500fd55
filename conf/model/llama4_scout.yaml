name: &name meta-llama/Llama-4-Scout-17B-16E-Instruct
shape:
  name: *name
  model_type: llama4
  text_config:
    max_position_embeddings: 10485760
  vision_config:
    hidden_size: 1408
    image_size: 336
    vision_output_dim: 4096
