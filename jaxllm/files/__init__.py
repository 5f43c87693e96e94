"""Model files in, named tensors out, and back: folders, the hub, safetensors, orbax and GGUF."""
