"""Streams a model through its recipe into a new file."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, Keys

from qgen.codegen.format import Format
from qgen.codegen.language.expressions import Array
from qgen.convert import slabs
from qgen.convert.programs import file_type
from qgen.convert.recipe import Step
from qgen.gguf import formats as gguf_formats
from qgen.gguf.file import PLAIN_TYPES, GgufFile
from qgen.gguf.imatrix import Imatrix, importance_of
from qgen.gguf.writer import Entry, encoded, gguf_size, write_gguf

_COPIED_BYTES = 32 << 20  # at once


@dataclass
class Outcome:
    step: Step
    entry: Entry
    importance: Array | None
    squared_error: float = 0
    energy: float = 0
    calibrated: Path | None = None  # a file with its bytes, if a calibration has made them already
    encode: Callable[[], Array] | None = None  # gives its bytes, if a caller's own encoder makes them

    @property
    def type_name(self) -> str:
        return self.step.tensor.type_name if self.step.target is None else self.step.target.name


def relative_error(outcomes: Iterable[Outcome]) -> float:
    return slabs.relative_error((math.prod(o.entry.shape), o.squared_error, o.energy) for o in outcomes)


@dataclass
class Conversion:
    """All that is known of the new file before any weight is converted."""

    outcomes: list[Outcome]  # `convert_model` fills in their errors
    metadata: dict[str, bytes]
    alignment: int

    @property
    def entries(self) -> list[Entry]:
        """Each tensor's, and behind it that of its new side scale."""
        pairs = ((outcome, outcome.step.side_scale) for outcome in self.outcomes)
        return [part.entry for pair in pairs for part in pair if part]

    @property
    def size(self) -> int:
        return gguf_size(self.metadata, self.entries, self.alignment)

    @property
    def bits(self) -> float:
        """The bits a weight of the whole file."""
        return 8 * self.size / max(sum(math.prod(entry.shape) for entry in self.entries), 1)


def plan_conversion(model: GgufFile, steps: Sequence[Step], imatrix: Imatrix, kind: int | None = None) -> Conversion:
    """`kind` is the file's general.file_type. By default, it is that of the type which most weights are to get."""
    ids = gguf_formats.type_ids(step.stored for step in steps if isinstance(step.stored, Format))
    replaced = {step.side_scale.entry.name for step in steps if step.side_scale}
    kept = [step for step in steps if step.tensor.name not in replaced]
    outcomes = [Outcome(step, _entry(step, ids), _importance(step, imatrix)) for step in kept]
    metadata = _metadata(model, ids, file_type(_main_type(steps)) if kind is None else kind)
    return Conversion(outcomes, metadata, model.alignment)


def convert_model(
    conversion: Conversion,
    path: Path,
    device: str = "cpu",
    advance: Callable[[int], None] = lambda weights: None,
    overwrite: bool = True,
    threads: int | None = None,
) -> None:
    """`advance` is told of the weights as they are converted."""
    size = slabs.CPU_WEIGHTS if device == "cpu" else slabs.GPU_WEIGHTS
    work = (slab for outcome in conversion.outcomes for slab in _slabs(outcome, size))
    with closing(slabs.convert_all(work, device, threads)) as converted:
        pieces = (piece for outcome in conversion.outcomes for piece in _pieces(outcome, converted, advance))
        write_gguf(path, conversion.metadata, conversion.entries, pieces, conversion.alignment, overwrite)


def _importance(step: Step, imatrix: Imatrix) -> Array | None:
    if step.target is None:
        return None
    return importance_of(step.tensor, imatrix) if step.tensor.name in imatrix else step.estimate


def _entry(step: Step, ids: dict[Format, int]) -> Entry:
    tensor, stored = step.tensor, step.stored
    if isinstance(stored, Format):
        return Entry(tensor.name, tensor.shape, ids[stored], stored.row_bytes(tensor.shape[-1]))
    row_bytes = tensor.packed.shape[-1] if step.target is None else tensor.shape[-1] * PLAIN_TYPES[stored].itemsize
    return Entry(tensor.name, tensor.shape, stored, row_bytes)


def _slabs(outcome: Outcome, size: int) -> Iterator[slabs.Slab]:
    tensor, target, importance = outcome.step.tensor, outcome.step.target, outcome.importance
    if target is None or outcome.calibrated or outcome.encode:
        return
    rows = math.prod(tensor.shape[:-1])
    for run in slabs.row_runs(tensor.shape, size):
        matrices = np.arange(run.start, run.stop) * (1 if importance is None else len(importance)) // rows
        chosen = None if importance is None else importance[matrices if matrices[0] < matrices[-1] else matrices[0]]
        factors = side_scale.of_rows(run) if (side_scale := outcome.step.side_scale) else None
        yield slabs.Slab(tensor.name, tensor.rows(run), chosen, target, factors)


def _pieces(outcome: Outcome, converted: Iterator[slabs.Converted], advance: Callable[[int], None]) -> Iterator[Array]:
    yield from _own_pieces(outcome, converted, advance)
    if outcome.step.side_scale:
        yield outcome.step.side_scale.stored()


def _own_pieces(
    outcome: Outcome, converted: Iterator[slabs.Converted], advance: Callable[[int], None]
) -> Iterator[Array]:
    if outcome.encode:
        yield outcome.encode()
        return
    if outcome.step.target is None or outcome.calibrated:
        data = np.memmap(outcome.calibrated, mode="r") if outcome.calibrated else outcome.step.tensor.packed.reshape(-1)
        yield from (data[at : at + _COPIED_BYTES] for at in range(0, len(data), _COPIED_BYTES))
        return
    left = outcome.entry.size
    while left:
        packed, error, energy = next(converted)
        outcome.squared_error, outcome.energy = outcome.squared_error + error, outcome.energy + energy
        left -= packed.nbytes
        advance(len(packed) * outcome.entry.shape[-1])
        yield packed


def _metadata(model: GgufFile, ids: dict[Format, int], kind: int | None) -> dict[str, bytes]:
    """The model's own, byte for byte, but for what describes its types and its parts."""
    pairs = {key: pair for key, pair in model.encoded_metadata().items() if key != Keys.General.FILE_TYPE}
    added = {Keys.General.QUANTIZATION_VERSION: GGML_QUANT_VERSION, Keys.General.FILE_TYPE: kind}
    pairs |= {key: encoded(key, value) for key, value in added.items() if value is not None}
    return gguf_formats.with_formats(pairs, ids)


def _main_type(steps: Sequence[Step]) -> Format | int:
    """What was asked for most of the layers' weights. A small model's embedding may outweigh them all."""
    weights: Counter[Format | int] = Counter()
    for step in [step for step in steps if step.tensor.name.startswith("blk.")] or steps:
        weights[step.stored if step.asked is None else step.asked] += math.prod(step.tensor.shape)
    return max(weights, key=weights.__getitem__)
