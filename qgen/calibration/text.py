"""Cuts a text into the chunks of tokens on which a model is calibrated or scored."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgen.codegen.errors import Error
from qgen.runtime.verify.checks import spread

CHUNK_TOKENS = 512
_LEAST_TOKENS = 128
_WINDOW = 10 * CHUNK_TOKENS  # characters of a long text that are tokenized for each chunk


class Cutter(NamedTuple):
    tokenizer: Any
    context: int  # the most tokens that the model reads at once

    def chunks(self, text: str, most: int, what: str) -> Tensor:
        """[chunks, tokens], spread over the whole text. As in llama.cpp, each chunk starts with any BOS token."""
        if len(text) > most * _WINDOW:
            text = "\n".join(text[start : start + _WINDOW] for start in spread(len(text) - _WINDOW + 1, most))
        tokens = self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        if len(tokens) < _LEAST_TOKENS:
            raise Error(f"{what} has {len(tokens)} tokens; at least {_LEAST_TOKENS} are needed, and thousands are best")
        length = min(CHUNK_TOKENS, len(tokens), self.context)
        chunks = torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)
        chunks = chunks[torch.from_numpy(spread(len(chunks), most))]
        if start := self.tokenizer("").input_ids[:1]:
            chunks[:, 0] = start[0]
        return chunks

    def halves(self, text: str, most: int, what: str) -> tuple[Tensor, Tensor]:
        """The chunks of the text's first half, and those of its second."""
        middle = len(text) // 2
        first = self.chunks(text[:middle], most, f"the first half of {what}")
        return first, self.chunks(text[middle:], most, f"the second half of {what}")
