"""Measures speed, memory and perplexity."""
