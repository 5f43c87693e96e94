"""Turns the scheduler's plan into arrays, and runs the compiled programs on them."""
