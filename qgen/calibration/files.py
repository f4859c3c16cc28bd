"""Calibrates a GGUF model on a text, for `qgen quantize` and `qgen compare`."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from qgen.calibration.hollow import HollowModel
from qgen.calibration.matrices import matrix_at
from qgen.calibration.rounding import CHUNKS_AT_ONCE, Rounder
from qgen.calibration.sensitivity import Survey, survey
from qgen.calibration.sequence import Target, quantize_in_sequence
from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.convert.model import Conversion, Outcome
from qgen.convert.slabs import Converted
from qgen.gguf.imatrix import Imatrix, importance_of

# Shows the progress of some work, given its name and its amount, and gives a function that advances it.
Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


class Calibration:
    """A model and the chunks of text that it is calibrated on."""

    def __init__(
        self, hollow: HollowModel, chunks: torch.Tensor, imatrix: Imatrix, rounder: Rounder, progress: Progress
    ) -> None:
        self.hollow, self.chunks, self._rounder, self._progress = hollow, chunks, rounder, progress
        self._imatrix = imatrix

    @cached_property
    def survey(self) -> Survey:
        with self._progress("Measuring", 2 * len(self.hollow.chain)) as advance, self._within_memory():
            return survey(self.hollow, self.chunks, advance)

    def quantize(self, conversion: Conversion, folder: Path, what: str) -> None:
        """Fills in the outcomes of the matrices that multiply the tokens. Their bytes wait in files in `folder`."""
        outcomes = self._outcomes(conversion)
        targets = {path: self._target(path, outcome) for path, outcome in outcomes.items()}
        subject = self.hollow.subject(self.chunks, CHUNKS_AT_ONCE[self.hollow.device.type])
        sizes = {path: math.prod(self.hollow.stored[path].shape) for path in outcomes}
        places = {outcome.entry.name: folder / f"{index}.packed" for index, outcome in enumerate(conversion.outcomes)}

        def receive(path: str, result: Converted) -> None:
            outcome, entry = outcomes[path], outcomes[path].entry
            outcome.squared_error += result.error
            outcome.energy += result.energy
            if outcome.calibrated is None:
                outcome.calibrated, packed = places[entry.name], np.zeros(entry.size, np.uint8)
            else:  # the file fuses this matrix with an earlier one
                packed = np.fromfile(outcome.calibrated, np.uint8)
            matrices = packed.reshape(*result.packed.shape[:-2], -1, entry.row_bytes)
            matrices[..., self.hollow.stored[path].rows, :] = result.packed
            outcome.calibrated.write_bytes(packed.data)
            advance(sizes[path])

        with self._progress(what, sum(sizes.values())) as advance, self._within_memory():
            quantize_in_sequence(subject, targets, self._rounder, receive)

    def _outcomes(self, conversion: Conversion) -> dict[str, Outcome]:
        """By path. A tensor with a side scale is left out: the model runs on other weights than those stored."""
        hollow, by_name = self.hollow, {outcome.entry.name: outcome for outcome in conversion.outcomes}
        return {
            path: by_name[stored.tensor.name]
            for path, stored in hollow.stored.items()
            if isinstance(by_name[stored.tensor.name].step.target, Format)
            and matrix_at(hollow.model, path).multiplies_tokens
            and not stored.tensor.sides
        }

    def _target(self, path: str, outcome: Outcome) -> Target:
        assert isinstance(outcome.step.target, Format)
        importance = importance_of(outcome.step.tensor, self._imatrix)
        is_tied = self.hollow.is_tied and matrix_at(self.hollow.model, path).module is self.hollow.output
        given = None if importance is None else torch.tensor(importance)
        factors = outcome.step.side_scale.factors.tolist() if outcome.step.side_scale else ()
        return Target(
            outcome.entry.name, outcome.step.target, given, self.survey.as_input if is_tied else None, factors
        )

    @contextmanager
    def _within_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise Error("out of GPU memory; give fewer --chunks, or --device cpu") from None
