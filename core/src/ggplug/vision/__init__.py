"""Turns pictures into embeddings, with the vision towers of llama.cpp's `mmproj` files."""

from ggplug.vision.projector import Grid, Projector, Run
from ggplug.vision.registry import open_projector

__all__ = ["Grid", "Projector", "Run", "open_projector"]
