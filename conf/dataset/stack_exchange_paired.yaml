path: lvwerra/stack-exchange-paired
data_dir: data/rl
max_rows: 50000  # the whole set has millions
