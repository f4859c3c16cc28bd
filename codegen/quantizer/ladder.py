"""`scale` or `offset` as a product of factors, from the one that most weights share to the one that fewest do.

Each factor is enumerated: a sorted table of its values, with the raw fields that give each. A choice is one array of
indices for each factor. Targets and values are float32, one for each group, row after row.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array, Expr, is_float
from qgen.codegen.language.fields import Field
from qgen.codegen.language.spec import Spec
from qgen.codegen.reference.modules import to_host

Choice = list[Any]
_MOST_BITS = 20  # of one table; beyond that, fields keep their top bits only
_FLOAT_REACH = 256.0  # where a float's largest value is put, if a coarser factor can move it
_GAINS = (1, 0.88, 0.91, 0.94, 0.96, 0.98, 0.99, 1.01, 1.02, 1.04, 1.07, 1.1, 1.2, 1.42)


def divide(xp: Any, a: Any, b: Any) -> Any:
    """0 where b is 0."""
    return a / xp.where(b == 0, np.float32(np.inf), b)


class Factor:
    def __init__(self, xp: Any, spec: Spec, expr: Expr, pinned: Mapping[str, int]) -> None:
        self._xp, self.fields = xp, [field for field in spec.fields_of(expr) if field.name not in pinned]
        self.is_float = any(field.type in ("f16", "f32") for field in self.fields)
        raws = _combinations(self.fields)
        with np.errstate(all="ignore"):
            values = _evaluate(spec, expr, {**pinned, **raws}).astype(np.float32).ravel()
        finite = np.flatnonzero(np.isfinite(values))
        if not finite.size:
            raise Error(f"nothing can be quantized to {spec.name}: `{expr}` is never finite")
        values, first = np.unique(values[finite], return_index=True)
        self.lowest, self.highest = float(values[0]), float(values[-1])
        self.values, self._middles = xp.asarray(values), xp.asarray(values[1:] / 2 + values[:-1] / 2)
        self._raws = {name: xp.asarray(raw[finite[first]]) for name, raw in raws.items()}

    @property
    def ends(self) -> list[float]:
        """The values furthest from 0, on each side that has any."""
        ends = [end for end in (max(self.highest, 0), min(self.lowest, 0)) if end] or [1.0]
        return sorted(
            (math.copysign(min(abs(e), _FLOAT_REACH), e) if self.is_float else e for e in ends), key=lambda e: -abs(e)
        )

    def weights(self, columns: int) -> int:
        """How many share one choice."""
        return math.lcm(*(field.per or columns for field in self.fields))

    def nearest(self, targets: Any) -> Any:
        return (
            self._xp.searchsorted(self._middles, targets)
            if len(self._middles)
            else self._xp.zeros(len(targets), np.intp)
        )

    def raws(self, indices: Any, columns: int) -> Iterator[tuple[str, Any]]:
        for field in self.fields:
            copies = self.weights(columns) // (field.per or columns)
            yield (
                field.name,
                self._raws[field.name].take(indices).repeat(copies).reshape(-1, columns // (field.per or columns)),
            )


class Ladder:
    """Factors that read a field in `taken` are given: the other ladder chooses it. `pinned` fields never change."""

    def __init__(self, xp: Any, spec: Spec, expr: Expr, pinned: Mapping[str, int], taken: frozenset[str]) -> None:
        self._xp, self._spec = xp, spec
        parts = _merged(spec, list(_factors(spec, expr)), frozenset(pinned))
        self._given = [part for part in parts if part.names() & taken]
        self.pinned = {name: 0 for part in self._given for name in part.names() - taken} | dict(pinned)
        constants = [part for part in parts if part not in self._given and not part.names() - set(pinned)]
        self._constant = math.prod(float(_evaluate(spec, part, pinned)) for part in constants)
        if not math.isfinite(self._constant):
            raise Error(f"nothing can be quantized to {spec.name}: `{expr}` is never finite")
        factors = [Factor(xp, spec, part, pinned) for part in parts if part not in (*self._given, *constants)]
        # Of factors that are shared alike, a float comes last, since it can make up for the other.
        self.factors = sorted(factors, key=lambda factor: (-factor.weights(spec.block << 20), factor.is_float))
        self.is_tied = bool(self._given)
        self.has_steps = bool(factors) and not self.factors[-1].is_float

    @property
    def signs(self) -> list[int]:
        """Those that any group can have, whatever its neighbours choose."""
        if self.factors and len(self.factors[-1].ends) > 1:
            return [1, -1]
        if any(len(factor.ends) > 1 for factor in self.factors):
            return [1]
        return [int(math.copysign(1, self._constant * math.prod(factor.ends[0] for factor in self.factors)))]

    def can_negate_within(self, weights: int, columns: int) -> bool:
        return any(len(factor.ends) > 1 and weights % factor.weights(columns) == 0 for factor in self.factors)

    def given(self, raws: Mapping[str, Any], columns: int, group: int, groups: int) -> Any:
        """The product of the constants and the given factors, for each group."""
        value = self._xp.full(groups, self._constant, np.float32)
        for part in self._given:
            names = part.names() - set(self.pinned)
            spread = {
                name: to_host(raws[name]).ravel().repeat((self._spec.fields[name].per or columns) // group)
                for name in names
            }
            value = value * self._xp.asarray(_evaluate(self._spec, part, {**self.pinned, **spread}), np.float32)
        return value

    def value(self, choice: Choice, given: Any) -> Any:
        """Of as many factors as `choice` has."""
        for factor, indices in zip(self.factors, choice, strict=False):
            given = given * factor.values.take(indices).repeat(len(given) // len(indices))
        return given

    def raws(self, choice: Choice, columns: int) -> dict[str, Any]:
        return dict(
            item for factor, indices in zip(self.factors, choice, strict=True) for item in factor.raws(indices, columns)
        )

    def check_range(self, targets: Any) -> bool:
        most = abs(self._constant) * math.prod(max(-factor.lowest, factor.highest) for factor in self.factors)
        return self.is_tied or not self.factors or float(abs(targets).max()) <= 1.25 * most

    def fit(self, targets: Any, curvatures: Any, given: Any, columns: int, group: int) -> Choice:
        """The choice with the least sum of curvature * (value - target)^2, near enough."""
        choice: Choice = []
        for rank, factor in enumerate(self.factors):
            span, finer = factor.weights(columns) // group, self.factors[rank + 1 :]
            if not finer:
                return self.refit(
                    [*choice, self._xp.zeros(len(targets) // span, np.intp)], rank, targets, curvatures, given
                )
            rest = divide(self._xp, targets, self.value(choice, given))
            choice.append(self._cover(factor, finer, rest.reshape(-1, span), curvatures.reshape(-1, span)))
        return choice

    def refit(self, choice: Choice, rank: int, targets: Any, curvatures: Any, given: Any) -> Choice:
        """Chooses one factor again, by least squares."""
        xp, count = self._xp, len(choice[rank])
        for factor, indices in zip(self.factors, choice, strict=True):
            if factor is not self.factors[rank]:
                given = given * factor.values.take(indices).repeat(len(given) // len(indices))
        pull = curvatures * given.astype(np.float64)
        best = divide(
            xp, (pull * targets).reshape(count, -1).sum(axis=1), (pull * given).reshape(count, -1).sum(axis=1)
        )
        return [*choice[:rank], self.factors[rank].nearest(best.astype(np.float32)), *choice[rank + 1 :]]

    def stepped(self, choice: Choice, steps: int) -> Choice:
        """With the finest factor moved along its table."""
        return [*choice[:-1], (choice[-1] + steps).clip(0, len(self.factors[-1].values) - 1)]

    def _cover(self, factor: Factor, finer: Sequence[Factor], targets: Any, curvatures: Any) -> Any:
        """Sets a shared factor so that the finer ones reach the targets, which are [choices, groups of one]."""
        xp, last = self._xp, finer[-1]
        peaks = xp.take_along_axis(targets, abs(targets).argmax(axis=1)[:, None], axis=1)[:, 0]
        between = math.prod(other.ends[0] for other in finer[:-1])
        if len(last.ends) > 1 and len(factor.ends) == 1:
            peaks = abs(peaks) * math.copysign(1, factor.ends[0] * last.ends[0] * between)
        options = [
            factor.nearest(peaks * np.float32(gain / (end * between))) for end, gain in product(last.ends, _GAINS)
        ]
        larger = (options[0] + (1 if factor.ends[0] > 0 else -1)).clip(0, len(factor.values) - 1)
        if any(other.is_float for other in finer):  # which makes up for any value but 0
            return xp.where(factor.values.take(options[0]) == 0, larger, options[0])
        options.append(larger)
        sizes, errors = xp.where(peaks == 0, np.float32(1), peaks)[:, None], []
        for indices in options:
            shared = factor.values.take(indices)[:, None] * np.float32(between)
            reached = shared * last.values.take(last.nearest(divide(xp, targets, shared).ravel())).reshape(
                targets.shape
            )
            errors.append((curvatures * ((reached - targets) / sizes) ** 2).sum(axis=1))
        best = xp.nan_to_num(xp.stack(errors), nan=np.inf).argmin(axis=0)
        return xp.take_along_axis(xp.stack(options), best[None], axis=0)[0]


def _evaluate(spec: Spec, expr: Expr, raws: Mapping[str, Any]) -> Array:
    return spec.evaluate(expr, {name: spec.fields[name].value(np.asarray(raws[name])) for name in expr.names()})


def _factors(spec: Spec, expr: Expr) -> Iterator[Expr]:
    if expr.op == "mul" and is_float(expr, spec.float_names):
        for arg in expr.args:
            yield from _factors(spec, arg)
    elif expr.op == "div":
        yield from (*_factors(spec, expr.args[0]), Expr("div", (Expr("number", number=1.0), expr.args[1])))
    elif expr.op == "neg":
        yield from (Expr("number", number=-1.0), *_factors(spec, expr.args[0]))
    else:
        yield expr


def _merged(spec: Spec, parts: list[Expr], pinned: frozenset[str]) -> list[Expr]:
    """Joins the parts that must be chosen together: those that share a field, and integers with the same `per`."""

    def keys(part: Expr) -> set[object]:
        fields = [field for field in spec.fields_of(part) if field.name not in pinned]
        return {*(field.name for field in fields), *(field.per for field in fields if field.type not in ("f16", "f32"))}

    merged: list[Expr] = []
    for part in parts:
        related = [other for other in merged if keys(other) & keys(part)]
        merged = [other for other in merged if other not in related]
        as_float = Expr("mul", (Expr("number", number=1.0), part))
        merged.append(reduce(lambda a, b: Expr("mul", (a, b)), related, as_float))
    return merged


def _combinations(fields: Sequence[Field]) -> dict[str, Array]:
    kept = [field.bits for field in fields]
    while sum(kept) > _MOST_BITS:
        kept[kept.index(max(kept))] -= 1
    raws, rest = {}, np.arange(1 << sum(kept))
    for field, bits in zip(fields, kept, strict=True):
        raws[field.name], rest = np.minimum(rest % (1 << bits) << (field.bits - bits), field.choices - 1), rest >> bits
    return raws
