"""Quantizes a GGUF model into another."""
