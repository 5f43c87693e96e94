"""Private. What `LLM` and `AsyncLLM` share: start-up, input checks and output assembly."""
