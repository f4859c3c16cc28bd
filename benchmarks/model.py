"""A model of Llama 3 8B's shape with synthetic weights, packed and in bfloat16: decoding, a prompt, and memory.

Both run the same transformers code, with a static cache, inside CUDA graphs.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType
from transformers import AutoModelForCausalLM, StaticCache

import qgen
from qgen.gguf.writer import Entry, encoded, write_gguf
from qgen.runtime.cuda.graphs import microseconds
from qgen.runtime.verify.bench import synthetic_weights
from qgen.torch import load_model

WIDTH, INNER, KEYS, LAYERS, VOCABULARY = 4096, 14336, 1024, 32, 128256
PROMPT, CACHE = 512, 640


def write_model(path: Path, fmt: qgen.Format) -> None:
    layer = {"attn_q": (WIDTH, WIDTH), "attn_k": (KEYS, WIDTH), "attn_v": (KEYS, WIDTH), "attn_output": (WIDTH, WIDTH)}
    layer |= {"ffn_gate": (INNER, WIDTH), "ffn_up": (INNER, WIDTH), "ffn_down": (WIDTH, INNER)}
    layer |= {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    shapes = {"token_embd": (VOCABULARY, WIDTH), "output": (VOCABULARY, WIDTH), "output_norm": (WIDTH,)}
    shapes |= {f"blk.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
    data = {shape: synthetic_weights(fmt, *shape) for shape in set(shapes.values()) if len(shape) == 2}
    data[WIDTH,] = np.full(WIDTH, 0.01, np.float32).view(np.uint8)
    entries = [
        Entry(f"{name}.weight", shape, fmt.id if len(shape) == 2 else GGMLQuantizationType.F32, data[shape].shape[-1])
        for name, shape in shapes.items()
    ]
    sizes = {"block_count": LAYERS, "context_length": 8192, "embedding_length": WIDTH, "feed_forward_length": INNER}
    sizes |= {"attention.head_count": WIDTH // 128, "attention.head_count_kv": KEYS // 128}
    metadata = {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in sizes.items()}
    write_gguf(path, {k: encoded(k, v) for k, v in metadata.items()}, entries, (data[s] for s in shapes.values()))


def milliseconds(step: Callable[[], object]) -> float:
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return microseconds(graph.replay, torch.cuda.current_stream().cuda_stream, rounds=3) / 1e3


@torch.no_grad()
def measure(model: Any) -> tuple[float, float]:
    """Tokens a second while decoding after the prompt, and while reading it."""
    cache, places = StaticCache(model.config, CACHE), torch.arange(CACHE, device=model.device)
    tokens = torch.randint(VOCABULARY, (1, CACHE), device=model.device)

    def step(span: slice) -> None:
        mask = (places <= places[span, None])[None, None]
        inputs = {"position_ids": places[None, span], "attention_mask": mask, "past_key_values": cache}
        tokens[:, span.stop] = model(tokens[:, span], **inputs, logits_to_keep=1).logits[:, -1].argmax(dim=-1)

    reading = milliseconds(lambda: (cache.reset(), step(slice(0, PROMPT))))
    return 1e3 / milliseconds(lambda: step(slice(PROMPT, PROMPT + 1))), 1e3 * PROMPT / reading


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format")
    fmt = qgen.load_format(parser.parse_args().format)
    with tempfile.TemporaryDirectory() as folder:
        write_model(path := Path(folder, "model.gguf"), fmt)
        start, size = time.perf_counter(), sum(tensor.packed.nbytes for tensor in qgen.read_gguf(path).values())
        packed = load_model(path, "cuda", torch.bfloat16)
        held, peak = torch.cuda.memory_allocated() / size, torch.cuda.max_memory_allocated() / size
        print(f"{size / 1e9:.2f} GB loaded in {time.perf_counter() - start:.1f} s")
        print(f"torch holds {held:.3f} times that, and held at most {peak:.3f} times")
    with torch.device("cuda"):
        dense = AutoModelForCausalLM.from_config(packed.config, dtype=torch.bfloat16).eval()
    for name, model in ((fmt.name, packed), ("bfloat16", dense)):
        print("{}: {:.0f} tokens a second decoding, {:.0f} reading".format(name, *measure(model)))


if __name__ == "__main__":
    main()
