"""Guesses a reply's next tokens, so that one step can verify several. See docs/speculation.md."""
