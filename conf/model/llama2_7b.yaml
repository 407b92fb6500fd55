name: meta-llama/Llama-2-7b-hf
quantization: nf4
