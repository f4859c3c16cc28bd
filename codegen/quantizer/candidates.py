"""Searches every reading of a spec, and of the spec without some fields. Each span keeps its best candidate.

Spans share no field, so any mixture of candidates can be stored. A candidate is skipped for a span only where it could
gain little or nothing.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qgen.codegen.codec.modules import module_of
from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.spec import Spec
from qgen.codegen.quantizer.arrays import Module, run_sums, where
from qgen.codegen.quantizer.fixed import is_fixed, nearest_codes
from qgen.codegen.quantizer.groups import units_of
from qgen.codegen.quantizer.levels import ends_of, usable_codes
from qgen.codegen.quantizer.planning.plan import Plan, plans
from qgen.codegen.quantizer.planning.readings import Reading, readings, reductions, span_size
from qgen.codegen.quantizer.search import Search

Raws = dict[str, Array]

# A span is settled once its squared error is within this factor of the error with free scales. In a regular plan, what
# remains then is the rounding of fine steps, which no other start avoids.
_SETTLED_IF_REGULAR, _SETTLED = 1.3, 1.01
_CLIPPED = 0.25  # the share of a span's error that is due to clipping, from which a grid tries plain rounding
_SPARSE = 1 / 16  # of a span's weights, at most, are not zero
_FLOAT_ROUNDING = 1e-6  # the squared error, relative to the weights' squares, that rounding a scale to f16 can cause
_TOO_LARGE = 2  # times the squared error with free scales, in a span whose scales are out of reach


class _Outcome(NamedTuple):
    """For each span: the raw fields that a spec reads, and squared errors as float64."""

    raws: Raws
    errors: Array
    plain_errors: Array
    free_errors: Array
    out_of_reach: Array

    def in_spans(self, count: int) -> "_Outcome":
        """The same for fewer and longer spans."""
        raws = {name: raw.reshape(count, -1) for name, raw in self.raws.items()}
        return _Outcome(raws, *(array.reshape(count, -1).sum(axis=1) for array in self[1:]))


def best_fields(spec: Spec, values: Array, importance: Array) -> Raws:
    """The raw fields [rows, values a row] for float32 values and importance [rows, columns]."""
    if not usable_codes(spec.codebook).any():
        raise Error(f"nothing can be quantized to {spec.name}: each of its codes has an infinity or a NaN")
    if is_fixed(spec):
        return nearest_codes(spec, values)
    if not readings(spec, span_size(spec, values.shape[1])):
        raise Error(f"nothing can be quantized to {spec.name}: its scale is always zero or never finite")
    best = _Contest(reductions(spec), values, importance).best(spec)
    if (best.out_of_reach & ~(best.errors <= _TOO_LARGE * best.free_errors)).any():
        raise Error(f"a weight of {float(abs(values).max()):.3g} is too large for {spec.name}")
    if not module_of(values).isfinite(best.errors).all():
        raise Error(f"nothing can be quantized to {spec.name}: no finite scale and offset were found")
    return best.in_spans(len(values)).raws


def free_errors(spec: Spec, values: Array, importance: Array) -> Array:
    """Each span's squared error if its groups could have any scale, and any offset where the spec has one."""
    span = span_size(spec, values.shape[1])
    return _searched(spec, values.reshape(-1, span), importance.reshape(-1, span)).free_errors


class _Contest:
    """Sets specs against those that lack one of their fields, on the same rows."""

    def __init__(self, smaller: Mapping[Spec, Sequence[Spec]], values: Array, importance: Array) -> None:
        self._xp, self._smaller, self._values, self._importance = module_of(values), smaller, values, importance
        self._outcomes: dict[Spec, _Outcome] = {}

    def best(self, spec: Spec) -> _Outcome:
        if spec not in self._outcomes:
            self._outcomes[spec] = self._decide(spec)
        return self._outcomes[spec]

    def _decide(self, spec: Spec) -> _Outcome:
        xp, span = self._xp, span_size(spec, self._values.shape[1])
        values, importance = self._values.reshape(-1, span), self._importance.reshape(-1, span)
        best = _searched(spec, values, importance)
        is_regular = [reading.spec for reading in readings(spec, span)] == [spec] and plans(xp, spec, span)[
            0
        ].is_regular
        for smaller in self._smaller[spec]:
            if spec.offset and not smaller.offset:
                bars = _bars_without_offset(values, importance, best)
                is_open = _least_errors(smaller, values, importance) < bars
            else:
                bars, is_open = best.errors, best.errors > best.free_errors * (_SETTLED_IF_REGULAR * is_regular)
            spans = xp.flatnonzero(is_open)
            if not len(spans) or not _can_be_searched(xp, smaller, span_size(smaller, span)):
                continue
            if 2 * len(spans) > len(values):  # the outcome for all spans serves every spec that asks for it
                other = self.best(smaller).in_spans(len(values))
                raws, errors = {name: raw[spans] for name, raw in other.raws.items()}, other.errors[spans]
            else:
                contest = _Contest(self._smaller, values[spans], importance[spans])
                raws, errors, *_ = contest.best(smaller).in_spans(len(spans))
            _keep_better(best.raws, best.errors, spans, raws, errors, bars[spans])
        return best


def _can_be_searched(xp: Module, spec: Spec, span: int) -> bool:
    """Without one of its fields, a spec may have no finite scale or offset left."""
    try:
        return bool([plans(xp, reading.spec, span) for reading in readings(spec, span)])
    except Error:
        return False


def _searched(spec: Spec, values: Array, importance: Array) -> _Outcome:
    """The best of the spec's readings."""
    xp, span = module_of(values), values.shape[1]
    outcomes = (
        _outcome(spec, reading, plan, values, importance)
        for reading in readings(spec, span)
        for plan in plans(xp, reading.spec, span)
    )
    best = next(outcomes)
    for other in outcomes:
        wins = other.errors < best.errors
        best = _Outcome(
            raws={name: where(wins[:, None], other.raws[name], raw) for name, raw in best.raws.items()},
            errors=xp.minimum(best.errors, other.errors),
            plain_errors=xp.minimum(best.plain_errors, other.plain_errors),
            free_errors=xp.minimum(best.free_errors, other.free_errors),
            out_of_reach=best.out_of_reach & other.out_of_reach,
        )
    return best


def _outcome(spec: Spec, reading: Reading, plan: Plan, values: Array, importance: Array) -> _Outcome:
    xp, search, (count, span) = module_of(values), Search(plan, values, importance), values.shape
    free, per_span = search.free_fit(), search.groups.per_span
    state = search.from_free_fit(free)
    starts = []
    if plan.rounder.is_grid and plan.is_regular and not plan.offset:
        # Plain rounding costs a grid a whole search, and its larger scales gain only by clipping less.
        raws, errors = search.store.raws(state)
        clipping = run_sums(search.groups.clipping_errors(search.store.scale_and_offset(state)[0]), per_span)
        own_errors = plain_errors = errors
        starts.append((clipping > _CLIPPED * errors, Search.from_plain_rounding))
    else:
        own, plain = search.scored(state), search.plain()
        raws, errors = search.store.raws(search.best([own, plain]).state)
        own_errors, plain_errors = own.errors, plain.errors
    wished_errors = run_sums(free.error, per_span)
    settled = 0 if plan.shares_a_lopsided_sign else _SETTLED_IF_REGULAR if plan.is_regular else _SETTLED
    if plan.has_other_starts:
        starts.append((own_errors > settled * wished_errors, Search.from_other_starts))
    for wanted, start in starts:
        spans = xp.flatnonzero(wanted)
        if len(spans):
            again = Search(plan, values[spans], importance[spans])
            _keep_better(raws, errors, spans, *again.store.raws(start(again)), errors[spans])
    for field in spec.fields_of(spec.scale, spec.offset, spec.level):
        if field.name not in raws:
            raws[field.name] = xp.full((count, field.values_in(span)), reading.held.get(field.name, 0))
    squares = search.groups.units[::per_span].astype(np.float64) ** 2
    return _Outcome(raws, errors * squares, plain_errors * squares, wished_errors * squares, search.out_of_reach(free))


def _keep_better(raws: Raws, errors: Array, spans: Array, new_raws: Raws, new_errors: Array, bars: Array) -> None:
    """Changes `raws` and `errors` in those of `spans` whose new errors are under the bars. An absent field is 0."""
    wins = new_errors < bars
    errors[spans] = where(wins, new_errors, errors[spans])
    for name, raw in raws.items():
        raw[spans] = where(wins[:, None], new_raws.get(name, 0), raw[spans])


def _least_errors(spec: Spec, values: Array, importance: Array) -> Array:
    """A bound on each span's error without an offset: levels of one sign lose each group's values of the other sign."""
    (lowest, highest), size = ends_of(spec.codebook), spec.group_size(values.shape[1])
    if spec.signs or lowest.min() < 0 < highest.max():
        return values[:, 0] * 0
    units = units_of(abs(values).max(axis=1))
    values = values / units[:, None]
    signed_squares = (importance * values * abs(values)).reshape(len(values), -1, size)
    lost: Array = (abs(signed_squares).sum(axis=2) - abs(signed_squares.sum(axis=2))).sum(axis=1)
    return 0.499 * lost * units.astype(np.float64) ** 2


def _bars_without_offset(values: Array, importance: Array, best: _Outcome) -> Array:
    """The errors to beat. Having no offset keeps zeros exact, so in a sparse span it need only match plain rounding."""
    xp, bars = module_of(values), best.errors.copy()
    sparse = xp.flatnonzero((values != 0).sum(axis=1) <= _SPARSE * values.shape[1])
    squares = (importance[sparse] * values[sparse].astype(np.float64) ** 2).sum(axis=1)
    bars[sparse] = best.plain_errors[sparse] + _FLOAT_ROUNDING * squares + 1e-300
    return bars
