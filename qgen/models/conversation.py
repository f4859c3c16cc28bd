"""A conversation with a model: its turns as tokens, the cache between them, and an answer's text as it comes."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from transformers import DynamicCache

from qgen.codegen.errors import Error

_CHANNEL, _FINAL_CHANNEL = "<|channel|>", "<|channel|>final<|message|>"


class Transcript:
    """What has been said. Without a chat template it is one text, in which each turn starts a new line."""

    def __init__(self, tokenizer: Any, system: str | None, *, raw: bool) -> None:
        self._tokenizer, self.is_chat = tokenizer, bool(tokenizer.chat_template) and not raw
        self._messages = [] if system is None else [{"role": "system", "content": system}]

    def ids_with(self, text: str) -> list[int]:
        """The tokens that the model must have read to answer this text."""
        messages = [*self._messages, {"role": "user", "content": text}]
        if not self.is_chat:
            parts = (("" if message["role"] == "assistant" else "\n") + message["content"] for message in messages)
            return list(self._tokenizer("".join(parts).removeprefix("\n")).input_ids)
        try:
            return list(self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
        except Exception as error:  # a template is a program from the file, and can fail in any way
            cause = " ".join(str(error).split()) or type(error).__name__
            raise Error(f"the model's chat template failed: {cause:.300}; --raw runs without it") from None

    def add(self, text: str, answer: str) -> None:
        """gpt-oss writes its reasoning and its answer in channels. Its template takes back only the answer."""
        if self.is_chat and _CHANNEL in answer and _FINAL_CHANNEL in str(self._tokenizer.chat_template):
            answer = answer.partition(_FINAL_CHANNEL)[2].partition(_CHANNEL)[0]
        self._messages += [{"role": "user", "content": text}, {"role": "assistant", "content": answer}]


class _Stopped(Exception):
    """Leaves `generate` between two tokens. A stopping criterion would make the fused step wait for each."""


class Answer:
    """A streamer for `generate`, which shows each piece of text once it is whole. It goes on from `after`'s text.

    Only the last few tokens are decoded again. `tokenizers.DecodeStream` does the same, but it raises an exception at
    some bytes that are not UTF-8, which any model can write.
    """

    def __init__(
        self, tokenizer: Any, stops: Sequence[int], show: Callable[[str], None], after: Sequence[int] = ()
    ) -> None:
        self._decode, self._stops, self._show = tokenizer.backend_tokenizer.decode, set(stops), show
        self._shown, self._waiting = list(after), list[int]()
        self.ids, self.text, self.is_stopped = list[int](), "", False
        self.times: list[float] = []  # when the prompt and each token arrived

    @property
    def is_complete(self) -> bool:
        return bool(self.ids) and self.ids[-1] in self._stops

    def stop(self) -> None:
        """Makes the next token the last. A signal handler may call it."""
        self.is_stopped = True

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) == 1:
            return
        self.ids.append(tokens.item())
        if not self.is_complete:
            self._waiting.append(self.ids[-1])
            if not (piece := self._piece()).endswith("\N{REPLACEMENT CHARACTER}"):
                self._add(piece)
        if self.is_stopped:
            self.end()
            raise _Stopped

    def end(self) -> None:
        self._add(self._piece())

    def _piece(self) -> str:
        return str(self._decode(self._shown + self._waiting)[len(self._decode(self._shown)) :])

    def _add(self, piece: str) -> None:
        if piece:
            self._shown, self._waiting = self._waiting, []
            self.text += piece
            self._show(piece)


class Writer:
    """Continues one text after another. With `remembers`, the start that a text shares with the last is read once."""

    def __init__(self, model: Any, *, remembers: bool, **settings: Any) -> None:
        self._model, self._settings = model, settings
        self._has_states = any(DynamicCache(config=model.config).is_linear)
        # Past this length, LongRoPE gives all keys other angles, and the model then reads the whole text again.
        self._most_short_tokens = getattr(model.config, "original_max_position_embeddings", math.inf)
        self._cache = self._new_cache() if remembers else None
        self._cached_ids: list[int] = []

    def _new_cache(self) -> Any:
        """Made without the model's configuration, a cache keeps the places that a sliding window has left behind.

        It can then go back to any token, as it must when a template rewrites an earlier turn. Layers with linear
        attention keep only their latest state, so with them it can only go on.
        """
        return DynamicCache(config=self._model.config if self._has_states else None)

    def write(self, ids: list[int], most_tokens: int, answer: Answer) -> int:
        """Returns how many of the ids had to be read."""
        kept = 0
        while kept < min(len(self._cached_ids), len(ids) - 1) and self._cached_ids[kept] == ids[kept]:
            kept += 1
        if self._has_states and kept < len(self._cached_ids):
            kept = 0
        if kept <= self._most_short_tokens < max(len(ids), len(self._cached_ids)):
            kept = 0
        if self._cache is not None and not kept:
            self._cache = self._new_cache()
        elif self._cache is not None and kept < len(self._cached_ids):
            self._cache.crop(kept - len(self._cached_ids))
        self._cached_ids, prompt = [], torch.tensor([ids], device=self._model.device)
        inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt), "cache": self._cache}
        with suppress(_Stopped):
            self._model.generate(**inputs, max_new_tokens=most_tokens, streamer=answer, **self._settings)
        if self._cache is not None:
            self._cached_ids = (ids + answer.ids)[: int(self._cache.get_seq_length())]
        return len(ids) - kept
