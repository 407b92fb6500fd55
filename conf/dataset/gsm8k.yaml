path: openai/gsm8k
subset: main
