"""GPU kernels for LLM inference. Each has a plain-JAX twin, which is its specification.

Arrays go in and arrays come out; nothing here imports `jaxllm`.
"""
