"""Private. Where a model's files and named tensors come from, and how they reach the device."""
