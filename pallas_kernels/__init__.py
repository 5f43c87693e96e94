"""GPU kernels for LLM inference. Each has a plain-JAX twin, which is its specification.

An operation's entry point, its kernels and its twin all take the one description in its `inputs`
module. Sizes for which it has a `kernel_obstacle` get the twin. Nothing here imports `jaxllm`.
"""
