"""Reads llama.cpp's GGUF files as if they were Hugging Face folders."""

from jaxllm.weights.gguf.folder import GGUFFolder, is_gguf

__all__ = ["GGUFFolder", "is_gguf"]
