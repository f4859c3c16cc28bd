"""With all fields held, how each value of a table should move: a step of least squares."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qgen.codegen.codec import rows as codec
from qgen.codegen.language.expressions import Array, Expr, evaluate
from qgen.codegen.language.spec import Spec
from qgen.codegen.language.tables import arrays
from qgen.codegen.quantizer.arrays import divide, spread
from qgen.codegen.quantizer.fitting.tables import lookups
from qgen.codegen.quantizer.planning.algebra import ZERO, number

_NUDGE = 2.0**-7  # of a table's largest value; slopes are measured over this


class Readers(NamedTuple):
    """What the codes of a sample ask of one look-up. Arrays are [codes, width]."""

    places: Array  # of the values that they read, in the flattened table
    slopes: Array  # of the weights, by those values
    misses: Array
    importance: Array


class Coded:
    """Quantized weights, as [codes, width], with the value of each field for each code."""

    def __init__(self, spec: Spec, values: Array, importance: Array, raws: Mapping[str, Array]) -> None:
        width, columns = spec.codebook.width, values.shape[1]
        self._spec, self._columns = spec, np.arange(width)
        self._values, self._importance = values.reshape(-1, width), importance.reshape(-1, width)
        self._fields = {
            field.name: spread(field.value(raws[field.name]), (field.per or columns) // width).reshape(-1, 1)
            for field in spec.fields_of(spec.scale, spec.offset, spec.level)
        }
        self._signs: Array | np.float32 = np.float32(1)
        if spec.signs:
            ones = replace(spec, codebook=replace(spec.codebook, levels=np.ones_like(spec.codebook.levels)))
            self._signs = codec.levels(ones, raws, columns).reshape(-1, width).astype(np.float32)

    def readers(self, name: str, values: Mapping[str, Array]) -> list[Readers]:
        """For each look-up in this table, if the tables had these values."""
        spec, tables, found = self._spec, arrays(self._spec.tables) | dict(values), []
        exprs, table = (spec.scale, spec.level, spec.offset or ZERO), tables[name]
        weights, nudge = self._weights(exprs, tables), _NUDGE * (float(np.abs(table).max()) or 1.0)
        for node in (node for node in lookups(*exprs) if node.name == name):
            slopes = (self._weights(tuple(_nudged(expr, node, nudge) for expr in exprs), tables) - weights) / nudge
            entries = evaluate(node.args[0], self._fields, tables, self._columns)
            places = np.broadcast_to(entries * table.shape[1] + self._columns % table.shape[1], self._values.shape)
            found.append(Readers(places, slopes.astype(np.float64), self._values - weights, self._importance))
        return found

    def _weights(self, exprs: tuple[Expr, ...], tables: Mapping[str, Array]) -> Array:
        scale, level, offset = (evaluate(e, self._fields, tables, self._columns).astype(np.float32) for e in exprs)
        return np.broadcast_to(scale * level * self._signs + offset, self._values.shape)


def _nudged(expr: Expr, node: Expr, nudge: float) -> Expr:
    if expr == node:
        return Expr("add", (node, number(nudge)))
    return replace(expr, args=tuple(_nudged(arg, node, nudge) for arg in expr.args))


def joined(parts: list[Readers]) -> Readers:
    return Readers(*map(np.concatenate, zip(*parts, strict=True)))


def step_for(table: Array, readers: list[Readers]) -> Array:
    """Where several look-ups move one weight, each takes its share."""
    pulls, curvatures = np.zeros((2, table.size))
    for places, slopes, misses, importance in readers:
        pulls += np.bincount(places.ravel(), (importance * slopes * misses).ravel(), table.size)
        curvatures += np.bincount(places.ravel(), (importance * slopes * slopes).ravel(), table.size)
    return np.nan_to_num(divide(pulls, curvatures * len(readers)), posinf=0, neginf=0).reshape(table.shape)


def reseeded(table: Array, readers: Readers, idle_share: float, rng: np.random.Generator) -> Array:
    """Moves the entries that leave at most this share of the mean error, to where the errors are large.

    In the best table, every entry leaves about the same error.
    """
    entries, width = table.shape
    places, slopes, misses, importance = (array.reshape(-1, width) for array in readers)
    errors, owners = np.nan_to_num((importance * misses * misses * (slopes != 0)).sum(axis=1)), places[:, 0] // width
    totals = np.bincount(owners, errors, entries)
    idle = np.flatnonzero(totals <= idle_share * totals.mean())
    errors *= totals[owners] > totals.mean()
    idle, moved = idle[: np.count_nonzero(errors)], table.copy()
    if len(idle):
        codes = rng.choice(len(errors), len(idle), replace=False, p=errors / errors.sum())
        moved[idle] = table.ravel()[places[codes]] + divide(misses[codes], slopes[codes])
    return moved
