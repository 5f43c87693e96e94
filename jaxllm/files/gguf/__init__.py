"""Reads llama.cpp's GGUF files as if they were Hugging Face folders."""

from jaxllm.files.gguf.folder import GGUFFolder, is_gguf
from jaxllm.files.gguf.on_hub import HubGGUFFolder, is_tagged_id

__all__ = ["GGUFFolder", "HubGGUFFolder", "is_gguf", "is_tagged_id"]
