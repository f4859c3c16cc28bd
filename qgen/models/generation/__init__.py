"""The decoding loops behind `generate`: the fused step, and graph replay of a model's own forward pass."""
