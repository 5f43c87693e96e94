"""Decides what each step computes, and which pages and slots it uses. It imports no JAX."""
