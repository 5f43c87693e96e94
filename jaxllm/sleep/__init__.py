"""Private. Moving weights off the device and back, and accounting for memory on both sides."""
