"""One merged model from a run. No more than a layer of it and one new shard are in memory at any time."""
