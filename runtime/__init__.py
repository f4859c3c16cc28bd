"""Compiles, caches and launches the generated kernels, on a GPU or in the emulator."""
