"""transformers' loop for greedy choice and sampling, on the fused step."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.models.generation import caches, head_start
from qgen.models.generation.engines import Engine, engine_of
from qgen.models.generation.head_start import FIRST_ROOM
from qgen.models.generation.settings import sampling_for
from qgen.runtime.cuda.step.batch import Batch, Sampling
from qgen.runtime.operations import checked_ids

_KNOWN_INPUTS = {"attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep"}


def request_for(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **inputs: Any,
) -> "Request | None":
    """None unless the fused step gives what transformers' loop would."""
    config, cache = generation_config, inputs.get("cache")
    has_more = any(value is not None for name, value in inputs.items() if name not in _KNOWN_INPUTS)
    if synced_gpus or has_more or not caches.is_plain_call(model, config, inputs):
        return None
    if not isinstance(engine := engine_of(model), Engine) or not input_ids.numel() or not stopping_criteria.max_length:
        return None

    assert cache is not None
    past, given = cache.get_seq_length(), inputs.get("attention_mask")
    slots = getattr(config, "_mask_length", input_ids.shape[1])  # transformers drops a mask that hides nothing
    mask = np.ones((len(input_ids), slots), bool) if given is None else given.cpu().numpy() != 0
    new = mask.shape[1] - past
    if new < 1 or input_ids.shape[1] not in (new, mask.shape[1]) or not mask[:, -1].all():
        return None
    if past and (len(cache.layers), len(cache.layers[0].keys)) != (len(engine.transformer.layers), len(mask)):
        return None
    has_holes = (mask[:, :-1] > mask[:, 1:]).any()  # transformers' windows count those, and the step's do not
    if has_holes and any(layer.window for layer in engine.transformer.layers):
        return None
    if input_ids.shape[1] < mask.shape[1] and engine.short_room(past) < math.inf:  # it may have to read them again
        return None
    positions = inputs["position_ids"].cpu().numpy()
    if positions.shape[-1] < new or ((positions[:, -new:] != mask.cumsum(1)[:, -new:] - 1) & mask[:, -new:]).any():
        return None
    return Request(engine, model.config, input_ids, mask, cache, logits_processor, stopping_criteria, config, streamer)


@dataclass
class Request:
    engine: Engine
    model_config: Any
    input_ids: Tensor
    mask: Array  # of the cache's slots and the prompt's
    cache: Any
    processors: Any
    criteria: Any
    config: Any
    streamer: Any

    def __post_init__(self) -> None:
        self._prompt, self._has_ended = self.input_ids.cpu().numpy(), np.zeros(len(self.input_ids), bool)
        self._written: list[Array] = []
        self._first_padded: int | None = None  # the step whose tokens were first replaced by padding
        keeps = self.config.return_dict_in_generate
        self._scores: list[Tensor] | None = [] if keeps and self.config.output_scores else None
        self._logits: list[Tensor] | None = [] if keeps and self.config.output_logits else None
        self._steps = max(1, self.criteria.max_length - self._prompt.shape[1])
        # These are read before the prompts are awaited, since they are on the GPU.
        ends = [criterion for criterion in self.criteria if type(criterion) is transformers.EosTokenCriteria]
        self._stops = {token for criterion in ends for token in criterion.eos_token_id.reshape(-1).tolist()}
        self._other_criteria = [one for one in self.criteria if one not in ends and not self._is_length(one)]
        pads = any(hasattr(criterion, "eos_token_id") for criterion in self.criteria)
        self._pad = int(self.config._pad_token_tensor) if pads else None

    def run(self) -> Any:
        with self.engine.place.current() as stream:
            while not self._has_ended.all() and len(self._written) < self._steps:  # twice if a text becomes long
                self._read_and_write(stream)
        if self.streamer is not None:
            self.streamer.end()
        sequences = self._sequences(self.input_ids.device)
        if not self.config.return_dict_in_generate:
            return sequences
        scores, logits = (None if kept is None else tuple(kept) for kept in (self._scores, self._logits))
        return GenerateDecoderOnlyOutput(sequences=sequences, scores=scores, logits=logits, cache=self.cache)

    def _read_and_write(self, stream: int) -> None:
        """Writes until the end, or until the texts must be read again."""
        engine, vocabulary, texts = self.engine, self.engine.transformer.vocabulary, self._texts()
        mask = np.pad(self.mask, ((0, 0), (0, len(self._written))), constant_values=True)
        longest, past = int(mask.sum(axis=1).max()), self.cache.get_seq_length()
        if past and engine.short_room(longest) < 0 <= engine.short_room(int(mask[:, :past].sum(axis=1).max())):
            self.cache.layers[:], past = transformers.DynamicCache(config=self.model_config).layers, 0
        room, left = engine.short_room(longest), self._steps - len(self._written)
        steps, new = int(min(left, room + 1)) if room >= 0 else left, mask.shape[1] - past
        prompts = [
            checked_ids(ids[-new:][real[-new:]], 0, vocabulary, "token") for ids, real in zip(texts, mask, strict=True)
        ]
        with ExitStack() as stack:
            sampling, ready = self._sampling(), head_start.taken(engine, [] if past else prompts)
            batch = ready or stack.enter_context(engine.batch(len(prompts), longest))
            batch.stream = stream
            if past:
                batch.cache.reserve(longest + FIRST_ROOM, stream)
                caches.take_from(self.cache, torch.from_numpy(mask[:, :past]), self._tiles(batch))
                batch.rewind(mask[:, :past].sum(axis=1).tolist())
            if not ready:
                batch.read(prompts, FIRST_ROOM)
            batch.set_sampling(sampling or Sampling(), [ids[(ids >= 0) & (ids < vocabulary)] for ids in texts])
            batch.choose()
            self._write(self._chosen_on_the_device(batch, steps) if sampling else self._chosen_by_torch(batch, steps))
            is_over = self._has_ended.all() or steps == left
            if is_over and (self.config.return_dict_in_generate or getattr(self.cache, "_is_user_defined", False)):
                self._update_cache(batch, has_other_tokens=bool(sampling))
            elif ready and not is_over:
                batch.end()  # frees its cache now

    def _sampling(self) -> Sampling | None:
        if self._scores is not None or self._logits is not None:
            return None
        sizes = {
            "prompt_length": self._prompt.shape[1] + len(self._written),
            "vocabulary": self.engine.transformer.vocabulary,
        }
        sampling = sampling_for(self.processors, samples=bool(self.config.do_sample), **sizes)
        if sampling and sampling.temperature:
            return sampling._replace(seed=int(torch.randint(1 << 62, (), device=self.engine.place.torch_device)))
        return sampling

    def _chosen_on_the_device(self, batch: Batch, steps: int) -> Iterator[Array]:
        """The device is a step ahead, so it never waits for the host."""
        for step in range(steps):
            if step + 1 < steps:
                batch.step()
            yield np.array(batch.take())

    def _chosen_by_torch(self, batch: Batch, steps: int) -> Iterator[Array]:
        rows = self.engine.place.tensor(batch.memory.named["logits"], torch.float32)
        rows = rows.view(-1, batch.model.logits_stride)[: batch.size]
        for step in range(steps):
            if step:
                batch.step(self._written[-1])
            batch.take()
            logits = rows[:, : batch.model.vocabulary].to(self.input_ids.device, copy=True)
            scores = self.processors(self._sequences(logits.device), logits)
            for kept, values in ((self._scores, scores), (self._logits, logits)):
                if kept is not None:
                    kept.append(values)
            tokens = torch.multinomial(scores.softmax(dim=-1), 1)[:, 0] if self.config.do_sample else scores.argmax(-1)
            yield tokens.cpu().numpy()

    def _write(self, chosen: Iterator[Array]) -> None:
        """Takes tokens until every sequence has met a stopping criterion."""
        stops, others, pad, has_ended = self._stops, self._other_criteria, self._pad, self._has_ended
        for step, tokens in enumerate(chosen, len(self._written)):
            if pad is not None and has_ended.any():
                tokens[has_ended] = pad
                self._first_padded = step if self._first_padded is None else self._first_padded
            if tokens.min() < 0:
                raise Error("the model's logits are not finite, or every token is banned")
            self._written.append(tokens)
            has_ended |= [token in stops for token in tokens.tolist()]
            for criterion in others:
                # On the GPU, a criterion would have to wait for the step that is running.
                on_host = type(criterion) in (transformers.StopStringCriteria, transformers.MaxTimeCriteria)
                scores = None if self._scores is None else tuple(self._scores)
                verdict = criterion(self._sequences("cpu" if on_host else self.input_ids.device), scores)
                has_ended |= torch.as_tensor(verdict).cpu().numpy().astype(bool)
            if self.streamer is not None:
                self.streamer.put(torch.from_numpy(tokens))
            if has_ended.all():
                return

    def _is_length(self, criterion: Any) -> bool:
        return type(criterion) is transformers.MaxLengthCriteria and criterion.max_length == self.criteria.max_length

    def _texts(self) -> Array:
        written = np.array(self._written, np.int64).reshape(-1, len(self._prompt)).T
        return np.concatenate([self._prompt, written], axis=1)

    def _sequences(self, device: Any) -> Tensor:
        return torch.from_numpy(self._texts()).to(device)

    def _tiles(self, batch: Batch) -> Tensor:
        return self.engine.place.tensor(batch.cache.buffer, torch.float16).view(batch.cache.shape)

    def _update_cache(self, batch: Batch, *, has_other_tokens: bool) -> None:
        """It gets all tokens but the last. If the device wrote on past a sequence's end, the padding is read."""
        fed = np.array(self._written).T[:, :-1]
        if has_other_tokens and self._first_padded is not None and self._first_padded < fed.shape[1]:
            batch.rewind((self.mask.sum(axis=1) + self._first_padded).tolist())
            batch.read(list(fed[:, self._first_padded :]))
        mask = torch.from_numpy(np.pad(self.mask, ((0, 0), (0, fed.shape[1])), constant_values=True))
        caches.give_to(self.cache, mask, self._tiles(batch), batch.model.head_size, getattr(torch, batch.model.dtype))
