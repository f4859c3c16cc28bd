"""The plug-in with which vLLM serves GGUF files. vLLM finds `register` by its entry point."""

NAME = "qgen"  # of the quantization and of the loader


def register() -> None:
    """vLLM calls this in each of its processes, whatever the model is."""
    import qgen.vllm.plugin  # noqa: F401
