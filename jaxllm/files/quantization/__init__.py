"""Quantized checkpoints: what a config declares, and how each published layout is read."""
