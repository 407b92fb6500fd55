path: HuggingFaceH4/ultrafeedback_binarized
split: train_prefs
