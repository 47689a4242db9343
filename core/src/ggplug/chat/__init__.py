"""Turns messages into prompts, and a reply into its reasoning, text and tool calls."""
