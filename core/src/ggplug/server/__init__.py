"""OpenAI's API over HTTP. It translates requests and replies, and the engine does the rest."""
