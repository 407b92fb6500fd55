name: &name zai-org/GLM-4.5-Air
shape:
  name: *name
  model_type: glm4_moe
  head_dim: 128
  attention_bias: true
  rope_theta: 1000000
