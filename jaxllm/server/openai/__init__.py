"""OpenAI's chat and completions protocols, with vLLM's extensions."""
