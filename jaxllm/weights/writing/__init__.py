"""How the loader gets a tensor into the devices' arrays, and back."""
