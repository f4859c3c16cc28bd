"""Decides which shaders compute a product, and how they are dispatched."""
