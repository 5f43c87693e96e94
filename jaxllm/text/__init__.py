"""Text to tokens and back: tokenizers, chat templates, stop strings, parsers and grammars."""
