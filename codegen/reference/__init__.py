"""The NumPy reference: what the bytes of a format mean."""
