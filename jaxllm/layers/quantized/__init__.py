"""Quantized weights: their formats, and the packed arrays that the kernels take."""
