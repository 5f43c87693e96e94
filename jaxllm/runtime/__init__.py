"""Devices, their memory, threads and other hosts. Nothing here knows of models."""
