name: &name HuggingFaceTB/SmolVLM-256M-Instruct
shape:
  name: *name
  model_type: idefics3
  scale_factor: 4
  text_config:
    model_type: llama
    vocab_size: 49280
    hidden_size: 576
    intermediate_size: 1536
    num_hidden_layers: 30
    num_attention_heads: 9
    num_key_value_heads: 3
    max_position_embeddings: 8192
  vision_config:
    hidden_size: 768
    num_attention_heads: 12
    image_size: 512
    patch_size: 16
  pad_token_id: 2
  image_token_id: 49190
