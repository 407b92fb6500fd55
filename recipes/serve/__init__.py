"""`serve`: a run behind OpenAI's chat API.

A request passes through `guard`, `api`, `requests` and `preparing`, and becomes a job for the `scheduler`. Its tokens
come back through `replying`, which has `reading` or `forced_calls` make sense of them, and leave through `responses`.
"""
