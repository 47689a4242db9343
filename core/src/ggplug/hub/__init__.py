"""Finds a model by its path or its name on the hub, and caches downloads and conversions."""
