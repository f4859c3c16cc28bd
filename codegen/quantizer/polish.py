"""Small changes to stored scales and offsets. Each is kept only where it lowers the error."""

import math
from collections.abc import Sequence

import numpy as np

from qgen.codegen.language.expressions import Array
from qgen.codegen.quantizer.arrays import divide, merged, run_sums, spread
from qgen.codegen.quantizer.groups import Fit
from qgen.codegen.quantizer.planning.formulas import State
from qgen.codegen.quantizer.planning.solvers import Float, Steps
from qgen.codegen.quantizer.storing import Store

Moves = Sequence[Sequence[int]]  # each has a number of steps for each leaf

# By the number of leaves that move together. Each move costs a grid a whole search, so grids try only the near ones.
_NEAR_MOVES: dict[int, Moves] = {1: [(-1,), (1,)], 2: [(-1, 0), (1, 0), (0, -1), (0, 1)]}
_FAR_MOVES: dict[int, Moves] = {1: [(-2,), (2,)], 2: [(1, 1), (-1, -1), (1, -1), (-1, 1)]}
_TANGLED_MOVES: Moves = [(steps,) for size in (1, 2, 3, 4, 6, 8, 12) for steps in (-size, size)]


def polished(store: Store, state: State) -> State:
    """Steps move to their neighbours, with the codes chosen again, and floats are refitted with the codes held."""
    plan = store.plan
    if not (plan.steps or plan.offset or plan.tangled):
        return state
    finest = [leaf for part in (plan.scale, plan.offset) if part and isinstance(leaf := part.last_leaf, Steps)]
    if plan.twins and not plan.formulas.has_float(plan.twins[0].expr):
        finest = [leaf for leaf in plan.twins if isinstance(leaf, Steps)]
    together = [finest] if len({leaf.run for leaf in finest}) == 1 else [[leaf] for leaf in finest]
    sets = together + [[leaf] for leaf in plan.steps if leaf not in finest]
    has_fine_steps = plan.is_regular and plan.formulas.has_float(plan.spec.scale)
    for _ in range(1 if has_fine_steps else 2):  # a second round takes at most 0.2% off the built-in formats' errors
        fit = None
        for leaf in plan.tangled:
            if isinstance(leaf, Steps):
                state, fit = _stepped(store, state, [leaf], _TANGLED_MOVES)
        for leaves in sets:
            far = [] if plan.rounder.is_grid else _FAR_MOVES[len(leaves)]
            state, fit = _stepped(store, state, leaves, [*_NEAR_MOVES[len(leaves)], *far])
        for leaf in [*plan.floats, *plan.tangled]:
            if isinstance(leaf, Float):
                state, fit = _refitted(store, state, fit or store.measure(state), leaf)
    return state


def _stepped(store: Store, start: State, leaves: Sequence[Steps], moves: Moves) -> tuple[State, Fit]:
    """Each run of the leaves takes its best move, or stays."""
    xp, run = store.groups.xp, math.lcm(*(leaf.run for leaf in leaves))
    steps, places = xp.asarray([[0] * len(leaves), *moves]).T, [leaf.places(start) for leaf in leaves]
    moved, state = dict(start), dict(start)
    for leaf, place, own in zip(leaves, places, steps, strict=True):
        leaf.move_to(moved, place + own[:, None])
    scales, offsets = map(xp.atleast_2d, store.scale_and_offset(moved))
    fit, winners = store.groups.best_of(scales if len(scales) > 1 else scales.repeat(len(offsets), 0), offsets, run)
    for leaf, place, own in zip(leaves, places, steps, strict=True):
        leaf.move_to(state, place + own.take(winners[:: leaf.run]))
    return state, fit


def _refitted(store: Store, state: State, fit: Fit, leaf: Float) -> tuple[State, Fit]:
    """One step of least squares for a float. The fit's sums of misses are updated, and its error is left behind."""
    importance_sums = store.groups.importance_sums

    def effect(scale_change: Array, offset_change: Array) -> tuple[Array, Array, Array, Array]:
        """What a change takes off the two sums of misses, and its first-order and second-order terms in the error."""
        level_misses = scale_change * fit.level_squares + offset_change * fit.levels
        misses = scale_change * fit.levels + offset_change * importance_sums
        pull = run_sums(scale_change * fit.level_misses + offset_change * fit.misses, leaf.run)
        return level_misses, misses, pull, run_sums(scale_change * level_misses + offset_change * misses, leaf.run)

    *_, pull, curvature = effect(*store.slopes(state, leaf.expr.name))
    moved = dict(state)
    leaf.put(moved, (state[leaf.expr.name][:: leaf.run] + divide(pull, curvature)).astype(np.float32))
    scale, offset = store.scale_and_offset(moved)
    level_misses, misses, pull, curvature = effect(scale - fit.scale, offset - fit.offset)
    moved_fit = fit._replace(
        scale=scale, offset=offset, level_misses=fit.level_misses - level_misses, misses=fit.misses - misses
    )
    wins = spread(2 * pull > curvature, leaf.run)
    return merged(wins, moved, state), fit.improved(wins, moved_fit)
