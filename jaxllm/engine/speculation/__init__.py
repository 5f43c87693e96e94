"""Speculative decoding: steps that draft several tokens for a sequence, and verify them at once."""
