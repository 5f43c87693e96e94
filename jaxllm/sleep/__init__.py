"""All that changes an engine between steps: sleep, waking, weight updates and saving."""
