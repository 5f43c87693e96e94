"""The HTTP server, with the routes of OpenAI, Anthropic and vLLM."""
