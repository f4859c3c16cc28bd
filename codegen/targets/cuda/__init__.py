"""CUDA C++: the target's record, the kernels that can be instantiated, and their source."""
