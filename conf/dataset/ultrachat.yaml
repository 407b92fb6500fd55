path: HuggingFaceH4/ultrachat_200k
split: train_sft
