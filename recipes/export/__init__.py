"""`export`: merge a run into one model, with at most one layer and one new shard in memory at any time."""
