"""Writes checkpoints, from an engine or from another format."""
