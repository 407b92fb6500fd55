name: &name google/gemma-3-4b-it
shape:
  name: *name
  model_type: gemma3
  text_config:
    hidden_size: 2560
    intermediate_size: 10240
    num_hidden_layers: 34
    sliding_window: 1024
    rope_scaling: {rope_type: linear, factor: 8.0}
  vision_config:
    hidden_size: 1152
    intermediate_size: 4304
    num_hidden_layers: 27
    num_attention_heads: 16
    image_size: 896
    patch_size: 14
    vision_use_head: false
