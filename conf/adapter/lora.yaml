name: lora
r: 16
alpha: 32
dropout: 0.0
target_modules: all-linear
