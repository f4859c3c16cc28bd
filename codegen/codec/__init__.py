"""The NumPy reference: packs, unpacks and dequantizes the rows of any format."""
