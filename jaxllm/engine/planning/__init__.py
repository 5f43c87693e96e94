"""What is decided once at start-up: the sizes of the cache and of steps, and the towers."""
