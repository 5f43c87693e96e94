"""Takes named tensors into the device's arrays and back, and knows where each one's value is."""
