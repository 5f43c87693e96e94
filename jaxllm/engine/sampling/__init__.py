"""Chooses tokens from logits on the device, by each request's settings."""
