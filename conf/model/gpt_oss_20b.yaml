name: &name openai/gpt-oss-20b
shape:
  name: *name
  model_type: gpt_oss
  num_hidden_layers: 24
  num_local_experts: 32
  quantization_config: {quant_method: mxfp4}
