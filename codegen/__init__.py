"""From a spec to a NumPy codec, CUDA source and test cases. Nothing here touches a GPU."""
