"""The HTTP server, with the routes of OpenAI and vLLM."""
