"""Moves arrays between a device and the host, counts memory on both, and gives it back."""
