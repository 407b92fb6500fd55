"""Make what the model sees: examples go through the chat template and the tokenizer, and get their labels."""
