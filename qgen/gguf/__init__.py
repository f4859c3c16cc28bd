"""Reads and writes GGUF files: models, and importance matrices."""
