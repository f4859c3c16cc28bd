"""Reads a plain call's prompts while transformers is still preparing the call, which takes some milliseconds."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qgen.codegen.language.expressions import Array
from qgen.models.generation.engines import Engine, likely_engine_of
from qgen.runtime.cuda.step.batch import Batch

FIRST_ROOM = 256  # tokens that the cache is made for beyond the prompt; it grows when they are used up
_UNUSUAL_INPUTS = ("cache", "past_key_values", "inputs_embeds", "position_ids", "assistant_model", "custom_generate")
_UNUSUAL_SETTINGS = ("cache_implementation", "output_attentions", "output_hidden_states", "prompt_lookup_num_tokens")


class HeadStart(NamedTuple):
    engine: Engine
    prompts: list[Array]
    batch: Batch
    aside: ExitStack  # closing it makes torch's stream wait for the reading


_started: ContextVar[list[HeadStart]] = ContextVar("started")


@contextmanager
def reading_ahead(model: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Iterator[None]:
    """Round a call of `generate`. It only guesses what the call will need, and a wrong guess only costs time."""
    with ExitStack() as stack:
        stack.callback(_started.reset, _started.set(started := list[HeadStart]()))
        if _looks_plain(model, arguments, options) and isinstance(engine := likely_engine_of(model), Engine):
            ids = arguments[0] if arguments else options.get("input_ids", options.get("inputs"))
            if prompts := _prompts(ids, options.get("attention_mask"), engine.transformer.vocabulary):
                stack.enter_context(engine.place.current())
                batch = stack.enter_context(engine.batch(len(prompts), max(map(len, prompts))))
                aside = stack.enter_context(ExitStack())
                batch.stream = aside.enter_context(engine.place.aside())
                batch.read(prompts, FIRST_ROOM)
                started.append(HeadStart(engine, prompts, batch, aside))
        yield


def taken(engine: Engine, prompts: Sequence[Array]) -> Batch | None:
    """The batch that has read these prompts, if there is one."""
    if not (started := _started.get([])):
        return None
    start = started.pop()
    start.aside.close()
    if (
        start.engine is engine
        and len(prompts) == len(start.prompts)
        and all(map(np.array_equal, prompts, start.prompts))
    ):
        return start.batch
    start.batch.end()
    return None


def _looks_plain(model: Any, arguments: Sequence[Any], options: dict[str, Any]) -> bool:
    config = options.get("generation_config") or model.generation_config

    def setting(name: str) -> Any:
        return options.get(name, getattr(config, name, None))

    has_copies = any((setting(name) or 1) != 1 for name in ("num_beams", "num_return_sequences"))
    is_unusual = any(options.get(name) is not None for name in _UNUSUAL_INPUTS) or any(map(setting, _UNUSUAL_SETTINGS))
    return len(arguments) <= 1 and not model.training and not has_copies and not is_unusual


def _prompts(ids: object, mask: object, vocabulary: int) -> list[Array] | None:
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.dtype not in (torch.int32, torch.int64) or not ids.numel():
        return None
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != ids.shape):
        return None
    tokens = ids.cpu().numpy()
    real = np.ones(tokens.shape, bool) if mask is None else mask.cpu().bool().numpy()
    is_valid = real[:, -1].all() and 0 <= tokens.min() <= tokens.max() < vocabulary
    return [own[kept] for own, kept in zip(tokens, real, strict=True)] if is_valid else None
