"""The CUDA back end: a GPU, or the emulator, which runs the same kernels on the CPU."""
