"""Times `qgen quantize --text` on a random model of Llama 3 8B's shape, and reports the most GPU memory in use.

The model takes 16 GB in FOLDER, and the result 10 GB more while it is written. Nothing else should use the GPU.
"""

import argparse
import threading
import time
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel

from qgen import cli


def write_model(path: Path, layers: int, width: int, vocabulary: int) -> None:
    """Its tokens are single bytes, and the rest of its vocabulary is never used."""
    writer, rng, inner = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0), width * 7 // 2
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*sorted(ByteLevel.alphabet()), "th", *(f"<{n}>" for n in range(vocabulary - 257))])
    writer.add_token_merges(["t h"])

    @cache
    def values(*shape: int) -> np.ndarray:
        if len(shape) == 1:
            return np.ones(shape, np.float32)
        return (rng.standard_normal(shape, np.float32) * shape[1] ** -0.5).astype(np.float16)

    shapes = {"token_embd": (vocabulary, width), "output_norm": (width,), "output": (vocabulary, width)}
    layer = {"attn_norm": (width,), "attn_q": (width, width), "attn_output": (width, width), "ffn_norm": (width,)}
    layer |= dict.fromkeys(("attn_k", "attn_v"), (width // 4, width))
    layer |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    shapes |= {f"blk.{index}.{role}": shape for index in range(layers) for role, shape in layer.items()}
    for stem, shape in shapes.items():
        writer.add_tensor(f"{stem}.weight", values(*shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def watch_memory(samples: list[int], done: threading.Event) -> None:
    while torch.cuda.is_available() and not done.wait(0.01):
        free, total = torch.cuda.mem_get_info()
        samples.append(total - free)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    for name, default in (("layers", 32), ("width", 4096), ("vocabulary", 128256), ("chunks", 128)):
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments, samples = parser.parse_args(), [0]
    source, result, text = (arguments.folder / name for name in ("random.gguf", "random-quantized.gguf", "text.txt"))
    write_model(source, arguments.layers, arguments.width, arguments.vocabulary)
    text.write_text(" ".join(" ".join(topics.values()).split()))
    threading.Thread(target=watch_memory, args=(samples, done := threading.Event())).start()
    words = "quantize", source, result, "--format", "Q4_K_M", "--text", text, "--chunks", arguments.chunks, "--force"
    start = time.perf_counter()
    try:
        if status := cli.main([*map(str, words)]):
            raise SystemExit(status)
    finally:
        done.set()
    print(f"{time.perf_counter() - start:.0f} s, and at most {max(samples) / 1e9:.1f} GB of GPU memory")


if __name__ == "__main__":
    main()
