"""Recognises the logits processors that the device applies by itself."""

from collections.abc import Iterable, Iterator
from math import inf
from typing import Any

import transformers

from qgen.codegen.step_arguments import MAX_BANS
from qgen.runtime.cuda.step.batch import Sampling

_ALWAYS = (1 << 31) - 1
# In the order in which the device applies them: each one's class, and the setting that it holds under the same name.
_IN_ORDER = {
    transformers.RepetitionPenaltyLogitsProcessor: "penalty",
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}


def sampling_for(processors: Iterable[Any], *, samples: bool, prompt_length: int, vocabulary: int) -> Sampling | None:
    """None if torch has to apply them."""
    settings: dict[str, Any] = {}
    bans, allowed = list[tuple[int, int]](), list(_IN_ORDER)
    for processor in processors:
        if (own := _bans(processor, prompt_length)) is not None and set(settings) <= {"penalty", "temperature"}:
            bans += [(token, steps) for token, steps in own if 0 <= token < vocabulary]
        elif type(processor) in allowed and _is_plain(processor):
            name, allowed = _IN_ORDER[type(processor)], allowed[allowed.index(type(processor)) + 1 :]
            settings[name] = getattr(processor, name)
        else:
            return None
    settings["temperature"] = max(settings.get("temperature", 1), 1e-30) if samples else 0
    return Sampling(**settings, bans=tuple(bans)) if len(bans) <= MAX_BANS else None


def _is_plain(processor: Any) -> bool:
    usual = {"min_tokens_to_keep": 1, "filter_value": -inf, "prompt_ignore_length": None}
    return all(getattr(processor, name, value) == value for name, value in usual.items())


def _bans(processor: Any, prompt_length: int) -> Iterator[tuple[int, int]] | None:
    match type(processor):
        case transformers.SuppressTokensLogitsProcessor:
            tokens, steps = processor.suppress_tokens, _ALWAYS
        case transformers.MinLengthLogitsProcessor:
            tokens, steps = processor.eos_token_id, processor.min_length - prompt_length
        case transformers.MinNewTokensLengthLogitsProcessor:
            tokens = processor.eos_token_id
            steps = processor.min_new_tokens + processor.prompt_length_to_skip - prompt_length
        case _:
            return None
    return ((token, min(steps, _ALWAYS)) for token in tokens.reshape(-1).tolist())
