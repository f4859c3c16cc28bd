"""Runs a whole decoder of Llama's kind on the kernels alone: prompts in passes, and then a graph for each token."""
