"""The CUDA generator: tile layout, decode strategies and rendering."""
