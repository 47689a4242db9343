"""Converts a checkpoint that `transformers` saved to a GGUF file."""
