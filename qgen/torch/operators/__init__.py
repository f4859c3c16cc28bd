"""The operators in `torch.ops.qgen`, and the code that runs them."""
