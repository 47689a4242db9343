"""Holds a reply to a JSON schema, a grammar or the format of its tool calls."""
