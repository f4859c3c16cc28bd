"""Keeps, for each model, its description and some idle batches with their graphs."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from qgen.models.generation import places
from qgen.models.generation.structure import Structure
from qgen.models.generation.watching import Watch
from qgen.runtime.cuda.step.batch import Batch
from qgen.runtime.cuda.step.calls import Runner
from qgen.torch.packed import packed_in

_IDLE_BATCHES = 4


class Engine:
    """It holds none of the model's tensors, so moving or dropping the model frees them."""

    def __init__(self, model: Any, place: places.Place) -> None:
        self.place, self._structure, self._runner = place, Structure(model, place), Runner(place.backend)
        self.transformer, self._idle, self._lock = self._structure.transformer, list[Batch](), threading.Lock()

    def short_room(self, length: int) -> float:
        """The tokens that a text can gain before it must be read again, with the rotation for long texts."""
        return (self._structure.most_short_positions or math.inf) - length

    @contextmanager
    def batch(self, size: int, length: int) -> Iterator[Batch]:
        """One that no other thread has, for prompts of which the longest has this length."""
        model = self.transformer if self.short_room(length) >= 0 else self._structure.long_transformer
        with self._lock:
            batch = next((batch for batch in reversed(self._idle) if batch.size == size and batch.model is model), None)
            if batch:
                self._idle.remove(batch)
        batch = batch or Batch(self._runner, model, size, self.place.allocate)
        try:
            yield batch
        finally:
            batch.end()
        with self._lock:  # not after an exception, which may have left it half made
            self._idle = [*self._idle, batch][-_IDLE_BATCHES:]


class _Known(NamedTuple):
    """It is kept in the model, so that it ends with it."""

    watch: Watch
    engine: Engine | str

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model holds an empty tuple in its place."""
        return tuple, ()


def engine_of(model: Any) -> Engine | str:
    """The model's engine, or why it can have none."""
    known: _Known | None = vars(model).get("_qgen_engine")
    if not known or known.watch.has_changed(model):
        forget(model)
        if not (place := places.place_of(model)):
            return "it is not on a GPU"
        if not packed_in(model):
            return "it has no quantized layer"
        try:
            known = _Known(Watch(model), Engine(model, place))
        except places.Unfit as reason:
            known = _Known(Watch(model), str(reason))
        vars(model)["_qgen_engine"] = known
    return "it has hooks, or a replaced method" if known.watch.has_hooks(model) else known.engine


def likely_engine_of(model: Any) -> Engine | str:
    """Quicker than `engine_of`. The engine is safe to run, but may be out of date."""
    known: _Known | None = vars(model).get("_qgen_engine")
    return known.engine if known and not (known.watch.had_hooks or known.watch.has_moved()) else engine_of(model)


def forget(model: Any) -> None:
    """Frees its engine. The next one plans anew."""
    vars(model).pop("_qgen_engine", None)
