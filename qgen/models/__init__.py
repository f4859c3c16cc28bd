"""GGUF files as transformers models and tokenizers. Users reach them through `qgen.torch`."""
