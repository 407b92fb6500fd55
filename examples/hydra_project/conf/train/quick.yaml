max_steps: 4
batch_size: 4
