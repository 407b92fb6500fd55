name: &name meta-llama/Llama-2-7b-hf
quantization: nf4
shape:
  name: *name
  model_type: llama
  vocab_size: 32000
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 32
  max_position_embeddings: 4096
