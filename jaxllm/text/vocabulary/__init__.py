"""Builds `tokenizer.json` from the other forms in which a vocabulary is published."""
