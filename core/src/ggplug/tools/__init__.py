"""Writes what people start from: seeded models, and a backend's project."""
