"""Feeds sequences through a program: pages, micro-batches, sampling and replies."""
