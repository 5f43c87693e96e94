"""Reads llama.cpp's GGUF files as if they were Hugging Face folders."""
