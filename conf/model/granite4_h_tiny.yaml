name: &name ibm-granite/granite-4.0-h-tiny
shape:
  name: *name
  model_type: granitemoehybrid
  vocab_size: 100352
  hidden_size: 1536
  intermediate_size: 512
  num_local_experts: 64
  num_experts_per_tok: 6
  num_hidden_layers: 40
  num_attention_heads: 12
  num_key_value_heads: 4
  mamba_n_heads: 48
  mamba_d_state: 128
  max_position_embeddings: 131072
  tie_word_embeddings: true
  layer_types: [
    mamba, mamba, mamba, mamba, mamba, attention, mamba, mamba, mamba, mamba,
    mamba, mamba, mamba, mamba, mamba, attention, mamba, mamba, mamba, mamba,
    mamba, mamba, mamba, mamba, mamba, attention, mamba, mamba, mamba, mamba,
    mamba, mamba, mamba, mamba, mamba, attention, mamba, mamba, mamba, mamba]
