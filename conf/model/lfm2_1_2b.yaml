name: &name LiquidAI/LFM2-1.2B
shape:
  name: *name
  model_type: lfm2
  hidden_size: 2048
  num_hidden_layers: 16
  full_attn_idxs: [2, 5, 8, 10, 12, 14]
