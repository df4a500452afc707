"""The wire protocols: OpenAI's chat, completions and responses, and Anthropic's messages."""
