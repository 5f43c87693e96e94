"""Reads and checks the fields of a Hugging Face `config.json`."""
