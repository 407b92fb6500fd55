# The default: it must hold nothing but the name, or the rest would reach every `model.name=`.
name: HuggingFaceTB/SmolLM2-135M-Instruct
