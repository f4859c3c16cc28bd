"""Times `generate` as a user calls it, by the wall clock."""

import statistics
import time
from typing import Any, NamedTuple

import torch

WRITTEN = 128  # tokens of each sequence, after the one that reading gives
_ROUNDS = 3


class Rates(NamedTuple):
    """Tokens a second, summed over the sequences."""

    reading: float
    writing: float


def rates(model: Any, sequences: int, depth: int, **options: Any) -> Rates:
    """Reading is a call for one token. Writing is what a call for WRITTEN more takes beyond that.

    Every call has new random prompts. The first round is not counted, and the median of the others is.
    """

    def seconds(tokens: int) -> float:
        ids = torch.randint(model.config.vocab_size, (sequences, depth)).to(model.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}
        start = time.perf_counter()
        model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens if tokens > 1 else 0, **options).cpu()
        return time.perf_counter() - start

    _, *rounds = [(seconds(1 + WRITTEN), seconds(1)) for _ in range(1 + _ROUNDS)]
    both, reading = map(statistics.median, zip(*rounds, strict=True))
    return Rates(sequences * depth / reading, sequences * WRITTEN / (both - reading))
