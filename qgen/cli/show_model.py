"""`qgen show MODEL.gguf`. It describes any GGUF file, whether or not qgen can load its architecture."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from gguf import Keys

from qgen.cli.terminal import print_table, say, shape_text, size_text
from qgen.gguf.file import GgufFile

_IN_A_LAYER = re.compile(r"(.*?\.)(0|[1-9][0-9]{0,8})(\..*)", re.DOTALL)
_SIZES = {  # by their keys, which follow the architecture's name
    "block_count": "Layers",
    "embedding_length": "Width",
    "feed_forward_length": "Feed-forward width",
    "attention.head_count": "Heads",
    "attention.head_count_kv": "Key and value heads",
    "expert_count": "Experts",
    "expert_used_count": "Experts a token",
    "expert_feed_forward_length": "An expert's width",
    "context_length": "Context",
    "attention.sliding_window": "Sliding window",
}


def show_model(model: GgufFile) -> None:
    for title, text in _facts(model):
        say(f"{title + ':':<21}{text}")
    say()
    print_table(("tensor", "layers", "type", "shape", "size of each"), _rows(model), text=(0, 1, 2))
    kinds = ", ".join(f"{count} {name}" for name, count in Counter(t.type_name for t in model.values()).most_common())
    say(f"\n{len(model)} tensors: {kinds or 'none'}.")


def _facts(model: GgufFile) -> Iterator[tuple[str, str]]:
    architecture = model.metadata.get(Keys.General.ARCHITECTURE)
    yield "Architecture", "not given" if architecture is None else f"{architecture!s:.80}"
    for key, title in _SIZES.items():
        value = model.metadata.get(f"{architecture}.{key}")
        values = value if isinstance(value, list) else [value]  # a list has one for each layer
        if any(sizes := [size for size in values if type(size) is int]):
            yield title, " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))
    if isinstance(tokens := model.metadata.get(Keys.Tokenizer.LIST), list):
        yield "Vocabulary", f"{len(tokens):,}"
    known = [tensor.unscaled for tensor in model.values() if tensor.is_known]
    count, size = sum(math.prod(tensor.shape) for tensor in known), sum(tensor.packed.nbytes for tensor in known)
    yield "Weights", f"{count:,} in {size_text(size)}, which is {8 * size / max(count, 1):.2f} bits a weight"


def _rows(model: GgufFile) -> Iterator[tuple[str, ...]]:
    """Tensors that differ only in their layer share a row. Those of one name stay together."""
    layers: dict[str, dict[tuple[str, ...], list[int]]] = {}
    for name, tensor in model.items():
        size = size_text(tensor.unscaled.packed.nbytes) if tensor.is_known else "?"
        parts = _IN_A_LAYER.fullmatch(name)
        kinds = layers.setdefault(f"{parts[1]}*{parts[3]}" if parts else name, {})
        numbers = kinds.setdefault((tensor.unscaled.type_name, shape_text(tensor.shape), size), [])
        numbers += [int(parts[2])] if parts else []
    for name, kinds in layers.items():
        yield from ((name, _ranges_text(numbers), *kind) for kind, numbers in kinds.items())


def _ranges_text(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
