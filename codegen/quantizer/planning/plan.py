"""A plan is all that the search works out from one reading of a spec before it sees any weights."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from qgen.codegen.language.expressions import Array, Expr
from qgen.codegen.language.spec import Spec
from qgen.codegen.quantizer.arrays import Module
from qgen.codegen.quantizer.levels import resized
from qgen.codegen.quantizer.planning.algebra import ONE, factored, factors, product, terms, total
from qgen.codegen.quantizer.planning.formulas import FLOAT_TYPES, Formulas
from qgen.codegen.quantizer.planning.solvers import Float, Given, Inverse, Pair, Product, Solver, Steps, Sum
from qgen.codegen.quantizer.rounding import Rounder

_MOST_LISTED_BITS = 16  # of integer fields that are chosen together


@lru_cache(maxsize=64)
def plans(xp: Module, spec: Spec, span: int) -> list["Plan"]:
    """One plan, or one for each order if the scale and the offset share fields and either can be set first."""
    spec = resized(spec)
    formulas, rounder = Formulas(xp, spec, span), Rounder(xp, spec, span)
    scale_names, offset_names = spec.scale.names(), spec.offset.names() if spec.offset else set()
    orders = [False, True] if scale_names & offset_names and scale_names - offset_names else [False]
    if offset_names < scale_names:
        orders.reverse()
    return [Plan(formulas, rounder, offset_first) for offset_first in orders]


class Plan:
    def __init__(self, formulas: Formulas, rounder: Rounder, offset_first: bool) -> None:
        spec, builder = formulas.spec, _Builder(formulas)
        self.spec, self.formulas, self.rounder, self.offset_first = spec, formulas, rounder, offset_first
        self.offset = builder.solver(spec.offset) if spec.offset and offset_first else None
        self.scale = builder.solver(spec.scale)
        self.offset = self.offset or (builder.solver(spec.offset) if spec.offset else None)
        leaves = self.scale.leaves + (self.offset.leaves if self.offset else [])
        self.fields = spec.fields_of(spec.scale, spec.offset)
        self.floats = [leaf for leaf in leaves if isinstance(leaf, Float)]
        self.steps = [leaf for leaf in leaves if isinstance(leaf, Steps)]
        self.tangled = [_single(formulas, name) for name in sorted(builder.tangled)]  # set by trial alone
        self.scale_run = formulas.finest_run(spec.scale)
        self.offset_run = self.offset.run if self.offset and self.offset.leaves else 1
        self.shared = spec.scale.names() & spec.offset.names() if spec.offset else set()
        self.twins = self._twins()
        has_own_steps = any(leaf in self.steps for leaf in self.scale.leaves) or bool(self.twins and self.steps)
        self.needs_headroom = has_own_steps and (bool(self.twins) or set() < self.shared < spec.scale.names())
        low, high = formulas.bounds(spec.scale)
        self.signs = [sign for sign, end in ((1, high), (-1, -low)) if end > 0] or [1]
        self.signs_are_free = len(self.signs) == 2 and any(
            leaf.run == self.scale_run and _has_both_signs(formulas.bounds(leaf.expr)) for leaf in self.scale.leaves
        )
        self.largest_scale = max(high, -low) if spec.scale.names() else math.inf
        self.largest_offset = math.inf  # unless the levels have one sign, and so need the offset to reach the other
        if spec.offset and formulas.has_float(spec.offset) and not rounder.lowest < 0 < rounder.highest:
            self.largest_offset = max(map(abs, formulas.bounds(spec.offset)))
        # A variant or a separate sign that brings hardly any new levels may gain less than it disturbs the search.
        every_field_pays = rounder.variants_differ and (
            rounder.differs_from_its_mirror or all(len(leaf.fields) == 1 for leaf in leaves)
        )
        are_simple = all(_is_regular(part) for part in (self.scale, self.offset) if part)
        self.is_regular = are_simple and every_field_pays and not self.shared
        is_one_list = len(leaves) == 1 and self.is_regular
        self.has_other_starts = bool(leaves and (spec.offset or rounder.is_grid or not is_one_list))
        is_lopsided = rounder.lowest != -rounder.highest and not spec.offset
        self.shares_a_lopsided_sign = is_lopsided and len(self.signs) == 2 and not self.signs_are_free

    def _twins(self) -> tuple[Float | Steps, Float | Steps] | None:
        """Two fields that decide the scale and the offset between them, as `hi` and `lo` do."""
        formulas, exprs = self.formulas, (self.spec.scale, self.spec.offset or ONE)
        names = [name for name in sorted(self.shared) if all(formulas.is_arithmetic_in(expr, name) for expr in exprs)]
        fields = [field for field in self.fields if field.name in names and formulas.run(field) == 1]
        fields.sort(key=lambda field: field.is_float)
        if len(fields) < 2 or fields[0].is_float != fields[1].is_float:
            return None
        return _single(formulas, fields[0].name), _single(formulas, fields[1].name)


def _has_both_signs(bounds: tuple[float, float]) -> bool:
    return bounds[0] < 0 < bounds[1]


def _is_regular(solver: Solver) -> bool:
    """Whether each group has its own float or steps, or its own fine steps times a shared float."""
    while isinstance(solver, Inverse) and solver.is_constant_multiple:
        solver = solver.inner
    if isinstance(solver, Product) and isinstance(solver.head, Float) and isinstance(solver.rest, Steps):
        sizes: Array = np.unique(np.abs(solver.rest.values))
        return solver.run == 1 and len(sizes) >= 8 and bool(sizes[0] < sizes[-1] / 4 and sizes[-2] > 0.85 * sizes[-1])
    return isinstance(solver, Float | Steps) and solver.run == 1 and len(solver.fields) == 1


def _single(formulas: Formulas, name: str) -> Float | Steps:
    expr = Expr("name", name=name)
    return Float(formulas, expr) if formulas.has_float(expr) else Steps(formulas, expr)


class _Builder:
    """Makes solvers in the order in which they will run. A field is set by the first solver that reads it."""

    def __init__(self, formulas: Formulas) -> None:
        self._formulas, self._spec = formulas, formulas.spec
        self._taken: set[str] = set()
        self.tangled: set[str] = set()  # fields that no solver can set as freely as the spec allows

    def solver(self, expr: Expr) -> Solver:
        formulas, free = self._formulas, expr.names() - self._taken
        if not free:
            return Given(formulas, expr)
        if expr.op == "name" or (free == expr.names() and self._is_listable(expr)):
            self._taken |= free
            return _single(formulas, expr.name) if expr.op == "name" else Steps(formulas, expr)
        if expr.op == "abs" or (expr.op == "div" and expr.args[0] == ONE and len(factors(expr.args[1])) == 1):
            if len(expr.names()) > 1:
                return Inverse(formulas, expr, expr.op, ONE, self.solver(expr.args[-1]))
        elif found := self._split(expr, self._factors(factored(expr)), "mul") or self._split(expr, terms(expr), "add"):
            return found
        is_listed = free == expr.names()
        self._taken |= free
        if len(expr.names()) > 1:
            self.tangled |= free
        return Steps(formulas, expr) if is_listed else Given(formulas, expr)

    def _is_listable(self, expr: Expr) -> bool:
        fields = self._spec.fields_of(expr)
        is_small = sum(field.bits for field in fields) <= _MOST_LISTED_BITS
        return is_small and not self._formulas.has_float(expr) and len({field.per for field in fields}) == 1

    def _factors(self, expr: Expr) -> list[Expr]:
        """The factors, with a power of two split into one for each field that its exponent adds."""
        found = []
        for factor in factors(expr):
            if factor.op == "pow2" and len(factor.names()) > 1 and not self._is_listable(factor):
                parts = terms(factor.args[0])
                first, *others = sorted((part for part in parts if part.names()), key=self._order)
                exponents = [total([first, *(part for part in parts if not part.names())]), *others]
                found += [Expr("pow2", (exponent,)) for exponent in exponents]
            else:
                found.append(factor)
        return found

    def _split(self, expr: Expr, parts: Sequence[Expr], operation: str) -> Solver | None:
        """A solver for a product or sum of parts, or None if they cannot be set one after the other."""
        join: Callable[[Sequence[Expr]], Expr] = product if operation == "mul" else total
        given = [part for part in parts if part.names() <= self._taken]
        free = sorted((part for part in parts if part not in given), key=self._order)
        if given and join(free) != expr:
            return Inverse(self._formulas, expr, operation, join(given), self.solver(join(free)))
        if len(free) == 1 and free[0] != expr:  # as in `d / 1`
            return self.solver(free[0])
        head: list[Expr] = []
        for part in free:
            if not head or part.names() <= join(head).names() or self._is_listable(join([*head, part])):
                head.append(part)
        rest = [part for part in free if part not in head]
        if not rest:
            return None
        pair: type[Pair] = Product if operation == "mul" else Sum
        return pair(self._formulas, expr, self.solver(join(head)), self.solver(join(rest)))

    def _order(self, part: Expr) -> tuple[int, bool, int]:
        """The most widely shared part first. Of parts shared alike, a float comes last, to make up for the others."""
        fields = [field for field in self._spec.fields_of(part) if field.name not in self._taken]
        run = math.gcd(*map(self._formulas.run, fields))
        has_float = any(field.type in FLOAT_TYPES and self._formulas.run(field) == run for field in fields)
        return -run, has_float, len(fields)
