"""Lloyd's method: the weights are quantized, each table's values move to where they leave least error, and so on."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from qgen.codegen.errors import Error
from qgen.codegen.quantizer.fitting.samples import Rows, Sample, sample_of
from qgen.codegen.quantizer.fitting.steps import Coded, joined, reseeded, step_for
from qgen.codegen.quantizer.fitting.tables import Learnable, Values, with_tables

ROUNDS = 48
_CALM_ROUNDS = 4  # the last ones, which take the whole sample and no momentum
_RESEEDING_ROUNDS = 24  # the first ones
_MOMENTUM = 0.75
_IDLE_SHARE = 0.25  # for a grid; a scalar table only moves the entries that are never chosen
_MOST_WEIGHTS = 1 << 21
_MOST_SHARES = 8  # of the sample, of which each of the other rounds takes one
_WEIGHTS_A_VALUE = 128  # of the tables, at least, in a share
_SET_ASIDE = 8  # one in so many pieces judges the result, and is not learnt from


class Learnt(NamedTuple):
    """The relative errors are those on the weights that were set aside."""

    values: Values
    weights: int  # that they were learnt from
    error_before: float
    error: float


def learn(tables: Learnable, matrices: Iterable[Rows], advance: Callable[[int], None] = lambda rounds: None) -> Learnt:
    """If the learnt values are no better than the given ones, those stay."""
    spec, whole = tables.spec, sample_of(tables.spec, matrices, _MOST_WEIGHTS)
    aside, sample = whole.share(0, _SET_ASIDE), whole.without(0, _SET_ASIDE)
    if sample.size < (count := sum(own.size for own in tables.given.values())):
        cause = f"the tables of {spec.name} have {count} values, and only {sample.size} weights to learn them from"
        raise Error(f"{cause}; give a larger model, or a smaller table")
    before = aside.error(spec)  # comes first, since it may refuse the weights
    shares = min(max(sample.size // (_WEIGHTS_A_VALUE * count), 1), _MOST_SHARES)
    values = tables.final(_improved(tables, sample, shares, advance))
    after = aside.error(with_tables(spec, values))
    return Learnt(values if after < before else tables.given, sample.size, before, min(before, after))


@np.errstate(all="ignore")
def _improved(tables: Learnable, sample: Sample, shares: int, advance: Callable[[int], None]) -> Values:
    """Works on floats, since whole numbers would stop at the first step that is under a half."""
    values, rng = {name: own.astype(np.float32) for name, own in tables.given.items()}, np.random.default_rng(0)
    speeds = {name: np.zeros_like(own) for name, own in values.items()}
    for done in range(ROUNDS):
        is_calm, spec = done >= ROUNDS - _CALM_ROUNDS, with_tables(tables.spec, values)
        some = sample if is_calm else sample.share(done % shares, shares)
        coded = [Coded(spec, *own) for own in some.quantized(spec)]
        for name in values if coded else ():
            table = values[name]
            readers = [joined(list(own)) for own in zip(*(part.readers(name, values) for part in coded), strict=True)]
            speeds[name] = step_for(table, readers) + (0 if is_calm else _MOMENTUM) * speeds[name]
            wished = table + speeds[name]
            if done < _RESEEDING_ROUNDS and len(readers) == 1:
                seeded = reseeded(table, readers[0], _IDLE_SHARE * (table.shape[1] > 1), rng)
                is_moved = (seeded != table).any(axis=1)
                wished[is_moved], speeds[name][is_moved] = seeded[is_moved], 0
            values = tables.allowed(values | {name: wished.astype(np.float32)}, values)
        advance(1)
    return values
