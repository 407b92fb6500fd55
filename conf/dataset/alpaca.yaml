path: tatsu-lab/alpaca
