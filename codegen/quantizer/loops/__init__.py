"""The search's inner loops, which Numba compiles for the CPU and for the GPU from the same text."""
