path: tatsu-lab/alpaca
ignore_columns: [text]  # the other columns again, in Alpaca's own template
