name: &name google/gemma-4-E4B-it
shape:
  name: *name
  model_type: gemma4
  text_config:
    hidden_size: 2560
    intermediate_size: 10240
    num_hidden_layers: 42
    num_key_value_heads: 2
    num_kv_shared_layers: 18
    final_logit_softcapping: 30.0
  vision_config:
    use_clipped_linears: true
  audio_config: {}  # The default audio tower. Without this line there is none.
