"""The Vulkan back end: compute shaders for the GPUs of any vendor."""
