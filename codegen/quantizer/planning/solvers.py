"""Solvers set the fields of an expression so that its value comes near a target in each group.

They form a tree like the expression's. In a product or a sum, the part that most groups share is the head. It is set
first, so that the rest can reach all their targets. Near means a small sum of `curvature * (value - target)^2`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from qgen.codegen.language.expressions import Array, Expr
from qgen.codegen.quantizer.arrays import divide, run_maxima, run_means, run_minima, run_sums, spread, where
from qgen.codegen.quantizer.loops.steps import Ladder, nearest_places, product_errors
from qgen.codegen.quantizer.planning.algebra import terms, total
from qgen.codegen.quantizer.planning.formulas import FLOAT_TYPES, Formulas, State, nearest_floats

Gains = Sequence[float]  # multiples to try of the smallest head with which the rest of a product reaches its targets
PLAIN_GAINS: Gains = (1,)
ALL_GAINS: Gains = (1, 0.88, 0.91, 0.94, 0.96, 0.98, 0.99, 1.01, 1.02, 1.04, 1.07, 1.1, 1.2, 1.42)
_MOST_LEAVES_TRIED = 4  # trials nest, so a pair with more leaves takes its first head untried
_FLOAT_REACH = 256.0  # where a float's largest value is put, if a coarser factor can move it


class Solver(ABC):
    def __init__(self, formulas: Formulas, expr: Expr, parts: Sequence["Solver"] = ()) -> None:
        self.formulas, self.expr = formulas, expr
        self.leaves: list[Leaf] = [leaf for part in parts for leaf in part.leaves]  # in the order in which they are set

    @cached_property
    def run(self) -> int:
        """How many groups share every field that this solver sets."""
        return math.gcd(self.formulas.span // self.formulas.group, *(leaf.run for leaf in self.leaves))

    @property
    def last_leaf(self) -> "Leaf | None":
        """The leaf that is set last, which fewest groups share."""
        return self.leaves[-1] if self.leaves else None

    @abstractmethod
    def solve(self, state: State, targets: Array, curvatures: Array, gains: Gains) -> Array:
        """Sets its fields in `state`, and returns the expression's value."""

    def put(self, state: State, targets: Array) -> Array:
        """As `solve`, given one target for each run."""
        targets = spread(targets, self.run)
        return self.solve(state, targets, self.formulas.xp.ones_like(targets), PLAIN_GAINS)

    def beyond(self, targets: Array) -> Array:
        """Targets that `put` rounds away from zero."""
        return targets


class Given(Solver):
    """An expression in which nothing is left to set."""

    def solve(self, state: State, targets: Array, curvatures: Array, gains: Gains) -> Array:
        result: Array = self.formulas.value(self.expr, state) + self.formulas.xp.zeros_like(targets)
        return result


class Leaf(Solver):
    def __init__(self, formulas: Formulas, expr: Expr) -> None:
        super().__init__(formulas, expr)
        self.leaves, self.fields = [self], formulas.spec.fields_of(expr)

    @cached_property
    def run(self) -> int:
        return math.lcm(*map(self.formulas.run, self.fields))

    def solve(self, state: State, targets: Array, curvatures: Array, gains: Gains) -> Array:
        return self.put(state, run_means(targets, curvatures, self.run))

    @abstractmethod
    def put(self, state: State, targets: Array) -> Array: ...

    @abstractmethod
    def nearest(self, targets: Array) -> Array:
        """The values that `put` would store, for targets of any shape."""


class Float(Leaf):
    """A float field of 16 or 32 bits."""

    def put(self, state: State, targets: Array) -> Array:
        state[self.expr.name] = spread(self.nearest(targets), self.run)
        return state[self.expr.name]

    def nearest(self, targets: Array) -> Array:
        return nearest_floats(self.fields[0], targets)

    def beyond(self, targets: Array) -> Array:
        kind = FLOAT_TYPES[self.fields[0].type]
        smallest: Array = self.formulas.xp.sign(targets) * np.float32(0.5 * float(kind.smallest_subnormal))
        return targets * np.float32(1 + float(kind.eps)) + smallest


class Steps(Leaf):
    """An expression with few enough values to list them."""

    def __init__(self, formulas: Formulas, expr: Expr) -> None:
        super().__init__(formulas, expr)
        xp, (self.values, fields) = formulas.xp, formulas.enumerated(expr)
        self._values: Array = xp.asarray(self.values)
        gaps = np.unique(np.diff(self.values.astype(np.float64)))
        step = gaps[0] if len(gaps) == 1 and 1e-20 < gaps[0] < 1e20 and abs(self.values[0]) < 1e5 * gaps[0] else 0
        even = self.values[0], np.float32(step), np.float32(step and 1 / step), np.float32(len(self.values) - 1)
        self.ladder = Ladder(self._values, even)
        self._fields = {name: xp.asarray(values) for name, values in fields.items()}

    def put(self, state: State, targets: Array) -> Array:
        places = self._nearest_places(targets)
        self.move_to(state, places)
        return spread(self._values.take(places), self.run)

    def beyond(self, targets: Array) -> Array:
        places = self._nearest_places(targets)
        values = self._values.take(places)
        places = places + ((targets > 0) & (values < targets)) - ((targets < 0) & (values > targets))
        values_beyond: Array = self._values.take(places.clip(0, len(self.values) - 1))
        return values_beyond

    def places(self, state: State) -> Array:
        """Where in its list of values each run stands."""
        return self._nearest_places(self.formulas.value(self.expr, state)[:: self.run])

    def move_to(self, state: State, places: Array) -> None:
        places = places.clip(0, len(self.values) - 1)
        state.update({name: spread(values.take(places), self.run) for name, values in self._fields.items()})

    def nearest(self, targets: Array) -> Array:
        return self._values.take(self._nearest_places(targets))

    def _nearest_places(self, targets: Array) -> Array:
        xp = self.formulas.xp
        places: Array = xp.empty(targets.shape, np.intp)
        nearest_places.over(places.size)(self.ladder, xp.ascontiguousarray(targets, np.float32).ravel(), places.ravel())
        return places


class Inverse(Solver):
    """`given * inner`, `given + inner`, `given / inner` or `abs(inner)`: the operation is undone on the targets."""

    def __init__(self, formulas: Formulas, expr: Expr, operation: str, given: Expr, inner: Solver) -> None:
        super().__init__(formulas, expr, [inner])
        self._operation, self._given, self.inner = operation, given, inner
        self.is_constant_multiple = operation == "mul" and not given.names()

    def solve(self, state: State, targets: Array, curvatures: Array, gains: Gains) -> Array:
        given = self.formulas.value(self._given, state)
        if self._operation == "mul":
            curvatures = curvatures if self.is_constant_multiple else _scaled(self.formulas, curvatures, given)
            return given * self.inner.solve(state, divide(targets, given), curvatures, gains)
        if self._operation == "add":
            return given + self.inner.solve(state, targets - given, curvatures, gains)
        if self._operation == "abs":
            return abs(self.inner.solve(state, targets.clip(0, None), curvatures, gains))
        inverses = where(targets == 0, np.float32(_FLOAT_REACH**2), divide(given, targets))
        return given / self.inner.solve(state, inverses, curvatures, gains)


class Pair(Solver):
    """A head and the rest. Several heads are tried, and each run of the head keeps the one that leaves least error."""

    def __init__(self, formulas: Formulas, expr: Expr, head: Solver, rest: Solver) -> None:
        super().__init__(formulas, expr, [head, rest])
        self.head, self.rest = head, rest
        self._rest_has_float = any(formulas.has_float(leaf.expr) for leaf in rest.leaves)

    def solve(self, state: State, targets: Array, curvatures: Array, gains: Gains) -> Array:
        xp, run, heads = self.formulas.xp, self.head.run, self._heads(targets, curvatures, gains)
        best = heads[0]
        if len(heads) > 1 and len(self.leaves) <= _MOST_LEAVES_TRIED:
            sizes = spread(run_maxima(abs(targets), run), run)  # dividing by these keeps the squares finite
            factors, tried = xp.sqrt(curvatures) / where(sizes > 1e-30, sizes, np.float32(1e-30)), xp.stack(heads)
            errors = self._errors(state, tried, targets, curvatures, factors)
            best = tried[xp.fmin(errors, np.float32(np.inf)).argmin(axis=0), xp.arange(len(best))]
        return self._with_head(state, best, targets, curvatures, gains)

    def _errors(self, state: State, tried: Array, targets: Array, curvatures: Array, factors: Array) -> Array:
        """For heads [trials, runs], the sums of the squares of the misses times their factors."""
        values = (self._with_head(dict(state), heads, targets, curvatures, PLAIN_GAINS) for heads in tried)
        sums = [run_sums(((value - targets) * factors) ** 2, self.head.run) for value in values]
        errors: Array = self.formulas.xp.stack(sums)
        return errors

    @abstractmethod
    def _heads(self, targets: Array, curvatures: Array, gains: Gains) -> list[Array]:
        """The targets to try for the head, one for each of its runs."""

    @abstractmethod
    def _with_head(self, state: State, heads: Array, targets: Array, curvatures: Array, gains: Gains) -> Array: ...


class Product(Pair):
    def __init__(self, formulas: Formulas, expr: Expr, head: Solver, rest: Solver) -> None:
        super().__init__(formulas, expr, head, rest)
        self._head_ends, self._rest_ends = (_ends(formulas, part.expr) for part in (head, rest))
        low, high = formulas.bounds(total(term for term in terms(rest.expr) if not formulas.has_float(term)))
        self._width = high - low  # of the steps that the rest adds to a float, as in `d * (s + b)`
        offset = formulas.spec.offset
        is_shared = bool(offset and offset.names() & formulas.spec.scale.names() & expr.names())
        self._head_is_shared_steps = is_shared and isinstance(head, Steps)

    def _heads(self, targets: Array, curvatures: Array, gains: Gains) -> list[Array]:
        run, ends = self.head.run, self._rest_ends
        highest, lowest = run_maxima(targets, run), run_minima(targets, run)
        peaks = where(highest >= -lowest, highest, lowest)
        if len(self._head_ends) == 2:
            covers = [peaks / np.float32(end) for end in ends]
        else:
            sign = math.copysign(1, self._head_ends[0])
            needs = [(highest if sign * end > 0 else -lowest).clip(0, None) / np.float32(abs(end)) for end in ends]
            covers = [sign * self.formulas.xp.maximum(needs[0], needs[-1])]
        if self._rest_has_float and self._head_is_shared_steps:  # whose finest grain the other expression may need
            return [self.formulas.xp.full_like(peaks, self._head_ends[0] / gains[0])]
        if self._rest_has_float:  # which makes up for any head but 0
            heads = [covers[0]]
            if len(terms(self.rest.expr)) > 1:
                heads += [run_means(targets, curvatures, run), lowest, highest]
                heads += [(highest - lowest) / np.float32(self._width)] if self._width else []
            return [self.head.beyond(head) for head in heads]
        rounded_out = self.head.beyond(covers[0] * np.float32(gains[0]))
        if len(gains) == 1:
            return [rounded_out]
        heads = [cover * np.float32(gain) for cover in covers for gain in gains] + [rounded_out]
        if len(self._head_ends) > len(ends):  # the head decides the sign, and the peak may have the rarer one
            heads.append((highest + lowest - peaks) / np.float32(ends[0]))
        return heads

    def _errors(self, state: State, tried: Array, targets: Array, curvatures: Array, factors: Array) -> Array:
        if not (isinstance(self.head, Leaf) and isinstance(self.rest, Steps) and self.rest.run == 1):
            return super()._errors(state, tried, targets, curvatures, factors)
        errors: Array = self.formulas.xp.zeros(tried.shape, np.float32)
        targets, factors = (a.reshape(-1, self.head.run).T.astype(np.float32, order="C") for a in (targets, factors))
        product_errors.over(tried.shape[1])(self.rest.ladder, targets, factors, self.head.nearest(tried), errors)
        return errors

    def _with_head(self, state: State, heads: Array, targets: Array, curvatures: Array, gains: Gains) -> Array:
        head = self.head.put(state, heads)
        if any(self.head.run % leaf.run for leaf in self.rest.leaves):
            curvatures = _scaled(self.formulas, curvatures, head)
        return head * self.rest.solve(state, divide(targets, head), curvatures, gains)


class Sum(Pair):
    def __init__(self, formulas: Formulas, expr: Expr, head: Solver, rest: Solver) -> None:
        super().__init__(formulas, expr, head, rest)
        self._rest_bounds = (0.0, 0.0) if self._rest_has_float else formulas.bounds(rest.expr)

    def _heads(self, targets: Array, curvatures: Array, gains: Gains) -> list[Array]:
        run, (low, high) = self.head.run, map(np.float32, self._rest_bounds)
        from_lowest, from_highest = run_minima(targets, run) - low, run_maxima(targets, run) - high
        mean = run_means(targets, curvatures, run) - (low + high) / 2
        return [mean, from_lowest, from_highest, from_lowest / 2 + from_highest / 2, self.formulas.xp.zeros_like(mean)]

    def _with_head(self, state: State, heads: Array, targets: Array, curvatures: Array, gains: Gains) -> Array:
        head = self.head.put(state, heads)
        return head + self.rest.solve(state, targets - head, curvatures, gains)


def _ends(formulas: Formulas, expr: Expr) -> list[float]:
    """The expression's values that are furthest from 0, on each side that has any, the furthest first."""
    low, high = formulas.bounds(expr)
    ends = [end for end in (max(high, 0), min(low, 0)) if end] or [1.0]
    if formulas.has_float(expr):
        ends = [math.copysign(min(abs(end), _FLOAT_REACH), end) for end in ends]
    return sorted(ends, key=lambda end: -abs(end))


def _scaled(formulas: Formulas, curvatures: Array, factor: Array) -> Array:
    """The curvatures for a value that `factor` multiplies, apart from a constant for each span."""
    groups = formulas.span // formulas.group
    relative = divide(factor, spread(run_maxima(abs(factor), groups), groups))
    scaled: Array = curvatures * relative * relative
    return scaled
