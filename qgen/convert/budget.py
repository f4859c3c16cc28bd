"""Chooses a format for each matrix, so that a file of a given size changes the model's predictions least."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
from gguf import Keys

from qgen.codegen.errors import Error
from qgen.codegen.format import Format, built_in_data, load_format
from qgen.codegen.language.expressions import Array
from qgen.convert import slabs
from qgen.convert.mixes import Assignment, weight_matrices
from qgen.convert.model import plan_conversion
from qgen.convert.recipe import Target, recipe
from qgen.convert.rules import count_of, of_kind
from qgen.convert.side_scales import standing_alone
from qgen.gguf.file import GgufFile, Tensor
from qgen.gguf.imatrix import estimated_for_output, importance_of
from qgen.runtime.verify.checks import spread

_DATA = "mixes/sizes.toml"
_SAMPLED_WEIGHTS = 1 << 19  # of a model, unless that leaves a tensor fewer than _LEAST_ROWS
_LEAST_ROWS = 4
_SIZED_ROWS = 256  # of a tensor, which tell the size of its weights
_STEPS = 1 << 16  # into which the spare bytes are divided


class Sensitivity(NamedTuple):
    """What errors in a tensor cost: each row's factor times the mean of its squared errors, weighed by column."""

    rows: Array  # [..., rows]
    columns: Array  # [..., columns], on any scale


class Budget:
    """A model, the most bytes that its file may have, and the formats to choose among. Overrides are not chosen."""

    def __init__(
        self, model: GgufFile, size: int, formats: Sequence[Format], overrides: Sequence[tuple[str, Target]]
    ) -> None:
        self._model, self._size, self._overrides = model, size, overrides
        formats = formats or list(map(load_format, built_in_data(_DATA)["formats"]))
        marked = recipe(model, formats[0], [(pattern, None) for pattern, _ in overrides], pure=True)
        self._tensors = [model[step.tensor.name] for step in marked if step.asked is not None]
        self._options = {tensor.name: _options(tensor, formats, model.alignment) for tensor in self._tensors}
        self._least = self._size_of({name: next(iter(options)) for name, options in self._options.items()})
        if self._least > size:
            bits = 8 * self._least / weight_count(model)
            smallest = f"the smallest file has {self._least} bytes, or {math.ceil(100 * bits) / 100} bits a weight"
            raise Error(f"{model.paths[0]} does not fit into {size} bytes: with these formats, {smallest}")

    def assignment(self, sensitivities: Mapping[str, Sensitivity], device: str, threads: int | None) -> Assignment:
        costs = _costs(self._tensors, self._options, sensitivities, device, threads)
        sizes = [np.array(list(options.values())) for options in self._options.values()]
        spare = self._size - self._least
        while True:  # a format of the user's own also takes room in the header
            picks = best_picks([own - own[0] for own in sizes], [costs[name] for name in self._options], max(spare, 0))
            choice = {name: list(own)[pick] for (name, own), pick in zip(self._options.items(), picks, strict=True)}
            if (excess := self._size_of(choice) - self._size) <= 0:
                return _assignment(choice)
            spare = sum(int(own[pick] - own[0]) for own, pick in zip(sizes, picks, strict=True)) - excess

    def _size_of(self, choice: Mapping[str, Format | None]) -> int:
        return plan_conversion(self._model, recipe(self._model, _assignment(choice), self._overrides), {}).size


def weight_count(model: GgufFile) -> int:
    return max(sum(math.prod(tensor.shape) for tensor in model.values()), 1)


def _assignment(choice: Mapping[str, Format | None]) -> Assignment:
    return Assignment({name: fmt for name, fmt in choice.items() if fmt}, {}, None)


def _options(tensor: Tensor, formats: Iterable[Format], alignment: int) -> dict[Format | None, int]:
    """What a tensor can become, with the bytes that it then takes, the smallest first. None keeps it."""
    rows, columns, kept = math.prod(tensor.shape[:-1]), tensor.shape[-1], tensor.unscaled.packed.size
    sizes = {fmt: rows * fmt.row_bytes(columns) for fmt in formats if columns % fmt.block == 0}
    options: list[tuple[Format | None, int]] = [(fmt, size) for fmt, size in sizes.items() if size < kept]
    if not options or tensor.format or len(tensor.shape) == 2:  # a layer's experts load only if all or none are packed
        options.append((None, kept))
    return {fmt: size + -size % alignment for fmt, size in sorted(options, key=lambda option: option[1])}


def best_picks(sizes: Sequence[Array], costs: Sequence[Array], room: int) -> list[int]:
    """Picks an option of each item, for the least total cost within `room`. Each item's first option has the size 0.

    This is the knapsack problem. It is solved exactly for sizes that are rounded up to a small part of the room.
    """
    room = min(room, sum(int(own.max()) for own in sizes) * 2)
    unit = max(1, -(-room // _STEPS))
    steps, least = [-(-own // unit) for own in sizes], np.zeros(room // unit + 1)  # the least cost in each room
    tables = []
    for own_steps, own_costs in zip(steps, costs, strict=True):
        best, table = least + own_costs[0], np.zeros(len(least), np.uint8)
        for option in np.flatnonzero(own_steps < len(least))[1:]:
            step = own_steps[option]
            totals = least[: len(least) - step] + own_costs[option]
            table[step:][totals < best[step:]] = option
            np.minimum(best[step:], totals, out=best[step:])
        least = best
        tables.append(table)
    picks, left = [], len(least) - 1
    for own_steps, table in zip(reversed(steps), reversed(tables), strict=True):
        picks.append(int(table[left]))
        left -= own_steps[picks[-1]]
    return picks[::-1]


def usual_sensitivities(model: GgufFile) -> dict[str, Sensitivity]:
    """For want of a text: a tensor's relative error costs what is usual for its kind.

    An importance matrix would mislead here. One token can give a few columns of a tensor nearly all its importance, and
    since every format fits those few well, the tensor would seem to need no bits.
    """
    matrices, known, sensitivities = weight_matrices(model), estimated_for_output(model), {}
    kinds = built_in_data(_DATA)["sensitivity"]
    factors = {tensor.name: factor for kind, factor in kinds.items() for tensor in of_kind(model, matrices, kind)}
    used, experts = (count_of(model, key) for key in (Keys.LLM.EXPERT_USED_COUNT, Keys.LLM.EXPERT_COUNT))
    for tensor in matrices:
        importance, shape = importance_of(tensor, known), tensor.shape
        columns = np.ones((math.prod(shape[:-2]), shape[-1])) if importance is None else importance
        _, values, weights = _rows(tensor, spread(math.prod(shape[:-1]), _SIZED_ROWS), columns)
        factor = factors.get(tensor.name, 1) * (used / experts if len(shape) > 2 and used and experts else 1)
        energy = float((weights * values**2).sum(axis=1).mean())
        sensitivities[tensor.name] = Sensitivity(np.full(shape[:-1], factor * shape[-1] / (energy or 1)), columns)
    return sensitivities


class _Sample(NamedTuple):
    rows: Array
    values: Array  # [rows, columns]
    weights: Array  # of the squared errors, likewise


def _rows(tensor: Tensor, rows: Array, columns: Array) -> _Sample:
    """Each row's weights sum to 1."""
    values = tensor.rows(rows).astype(np.float64)
    if not np.isfinite(values).all():
        raise Error(f"tensor {tensor.name}: the weights hold a NaN or an infinity")
    weights = columns.reshape(-1, tensor.shape[-1])[rows // tensor.shape[-2]].astype(np.float64) + 1e-300
    return _Sample(rows, values, weights / weights.sum(axis=1, keepdims=True))


def _sample(tensor: Tensor, sensitivity: Sensitivity, count: int) -> _Sample:
    """A few rows whose weighted squared errors sum to the whole tensor's cost. Costly rows are likelier to be taken."""

    def drawn(stakes: Array, count: int) -> Array:
        sums = np.cumsum(stakes)
        return np.asarray(np.searchsorted(sums, (np.arange(count) + 0.5) / count * sums[-1]))

    factors = sensitivity.rows.ravel()
    many = _rows(tensor, drawn(factors, _SIZED_ROWS), sensitivity.columns)
    energies = (many.weights * many.values**2).sum(axis=1) + 1e-300
    few = drawn(energies, count)
    shares = factors.sum() * (energies.mean() / energies[few]) / count
    return _Sample(many.rows[few], many.values[few], many.weights[few] * shares[:, None])


def _costs(
    tensors: Sequence[Tensor],
    options: Mapping[str, Mapping[Format | None, int]],
    sensitivities: Mapping[str, Sensitivity],
    device: str,
    threads: int | None,
) -> dict[str, Array]:
    """The cost of each option of each tensor. The samples of all tensors of one width are quantized together."""
    count = max(_LEAST_ROWS, min(_SAMPLED_WEIGHTS // max(sum(t.shape[-1] for t in tensors), 1), 4 * _LEAST_ROWS))
    samples = {tensor.name: _sample(tensor, sensitivities[tensor.name], count) for tensor in tensors}
    pools: dict[tuple[Format, int], list[str]] = {}
    for tensor in tensors:
        for fmt in filter(None, options[tensor.name]):
            pools.setdefault((fmt, tensor.shape[-1]), []).append(tensor.name)

    def slab(fmt: Format, names: list[str]) -> slabs.Slab:
        values, weights = (np.concatenate([samples[name][part] for name in names]) for part in (1, 2))
        return slabs.Slab(
            f"{names[0]}, or another of its width", values.astype(np.float32), weights, standing_alone(fmt)
        )

    costs: dict[str, dict[Format | None, float]] = {name: {None: 0} for name in samples}
    with closing(slabs.convert_all((slab(fmt, names) for (fmt, _), names in pools.items()), device, threads)) as done:
        for ((fmt, _), names), (packed, _, _) in zip(pools.items(), done, strict=True):
            for name, stored in zip(names, np.split(standing_alone(fmt).dequantize(packed), len(names)), strict=True):
                costs[name][fmt] = float((samples[name].weights * (stored - samples[name].values) ** 2).sum())
    return {name: np.array([costs[name][fmt] for fmt in options[name]]) for name in samples}
