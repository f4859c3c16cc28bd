"""Importance in a format with a rotation.

All stored weights of a run have the same importance, since each has an equal share of every column. What the columns
differ by lies between the stored weights, as moments. So error feedback, within each block, moves the errors into the
columns where they matter least.
"""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from qgen.codegen.codec.modules import module_of, to_host
from qgen.codegen.codec.rotation import rotated
from qgen.codegen.codec.rows import decode_rows, pack_nearest
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.spec import Spec
from qgen.codegen.quantizer.arrays import where
from qgen.codegen.quantizer.feedback.moments import Moments
from qgen.codegen.quantizer.feedback.sweeps import Sweeper, chosen_again, unit_of

_MOST_BANDS = 8  # of a chunk; each needs a factoring for every block


def misses(spec: Spec, values: Array, packed: Array) -> Array:
    """The plain weights, less those that packed rows give."""
    return values - rotated(decode_rows(spec, packed), spec.rotation)


class RotatedImportance:
    """Packs chunks of rows. It keeps the moments of the last importance, which the next chunk usually has too."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._importance, self._blocks = spec, np.zeros(0), list[Moments]()

    def packed(self, values: Array, stored: Array, importance: Array, raws: Mapping[str, Array]) -> Array:
        """Takes plain and rotated weights, and the search's fields. A row keeps those unless feedback does better."""
        spec, best = self._spec, pack_nearest(self._spec, raws)
        for rows in _bands(importance):
            runs = importance[rows].mean(axis=0, dtype=np.float64).reshape(-1, spec.rotation)
            if (runs == runs[:, :1]).all():
                continue
            packed = self._with_feedback(stored[rows], runs.ravel(), {name: raw[rows] for name, raw in raws.items()})
            new, old = (
                (importance[rows] * misses(spec, values[rows], own).astype(np.float64) ** 2).sum(axis=1)
                for own in (packed, best[rows])
            )
            best[rows] = where((new < old)[:, None], packed, best[rows])
        return best

    def _with_feedback(self, stored: Array, importance: Array, raws: Mapping[str, Array]) -> Array:
        xp, spec = module_of(stored), self._spec
        if not np.array_equal(on_host := to_host(importance), self._importance):
            self._importance, parts = on_host, importance.reshape(-1, spec.block)
            self._blocks = [Moments(xp.diag(part), unit_of(spec), spec.block, spec.rotation) for part in parts]
        stages = [(place * spec.block, block.stages[0]) for place, block in enumerate(self._blocks)]
        order = xp.concatenate([start + stage.order for start, stage in stages])
        sweeper = Sweeper(spec, stored, raws, order, xp.concatenate([stage.importance for _, stage in stages]))
        for start, stage in stages:
            sweeper.sweep(stage.gains, start)
        errors = sweeper.errors().take(xp.argsort(order), axis=0)
        del sweeper
        return chosen_again(spec, stored, raws, errors, self._blocks)


def _bands(importance: Array) -> list[slice]:
    """Neighbouring rows with the same importance. If there are too many such bands, some are joined."""
    starts = [0, *(1 + np.flatnonzero(to_host((importance[1:] != importance[:-1]).any(axis=1)))).tolist()]
    return [slice(*ends) for ends in pairwise([*starts[:: -(-len(starts) // _MOST_BANDS)], len(importance)])]
