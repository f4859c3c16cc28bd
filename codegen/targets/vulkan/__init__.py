"""The Vulkan target: compute shaders, written in Slang."""
