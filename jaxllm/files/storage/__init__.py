"""Bytes on a disk or on the hub: safetensors, orbax, and reading and replacing files safely."""
