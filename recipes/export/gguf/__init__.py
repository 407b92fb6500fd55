"""A merged model as one file for llama.cpp and Ollama, written by llama.cpp's own `gguf` package."""
