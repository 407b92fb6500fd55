"""`serve`: a run behind OpenAI's chat API, on transformers' server."""
