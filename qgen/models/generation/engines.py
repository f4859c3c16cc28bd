"""Keeps, for each model, its description and some idle batches with their graphs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from qgen.models.generation import places
from qgen.models.generation.structure import Structure, fingerprint
from qgen.runtime.cuda.step.batch import Batch
from qgen.runtime.cuda.step.calls import Runner

_IDLE_BATCHES = 4


class Engine:
    """It holds none of the model's tensors, so moving or dropping the model frees them."""

    def __init__(self, model: Any, place: places.Place) -> None:
        self.place, self._structure, self._runner = place, Structure(model, place), Runner(place.backend)
        self.transformer, self._idle, self._lock = self._structure.transformer, list[Batch](), threading.Lock()

    @contextmanager
    def batch(self, size: int) -> Iterator[Batch]:
        """One that no other thread has."""
        with self._lock:
            batch = next((batch for batch in reversed(self._idle) if batch.size == size), None)
            if batch:
                self._idle.remove(batch)
        batch = batch or Batch(self._runner, self.transformer, size, self.place.allocate)
        try:
            yield batch
        finally:
            batch.end()
        with self._lock:  # not after an exception, which may have left it half made
            self._idle = [*self._idle, batch][-_IDLE_BATCHES:]


_engines: WeakKeyDictionary[Any, tuple[list[object], Engine | str]] = WeakKeyDictionary()


def engine_of(model: Any) -> Engine | str:
    """The model's engine, or why it can have none."""
    if not (place := places.place_of(model)):
        return "it is not on a GPU"
    if (marks := fingerprint(model)) is None:
        return "it has hooks"
    known, engine = _engines.get(model, (None, ""))
    if known != marks:
        try:
            engine = Engine(model, place)
        except places.Unfit as reason:
            engine = str(reason)
        _engines[model] = marks, engine
    return engine
