"""Chooses the CUDA kernels for a product, and how they are launched."""
