"""Writes computed tables into the expressions that look them up, so that a kernel need not store them."""

from dataclasses import replace

from qgen.codegen.language.expressions import Expr
from qgen.codegen.language.spec import Spec


def inline_formulas(spec: Spec, expr: Expr, column: int = 0) -> Expr:
    """Replaces look-ups in computed tables by the tables' own expressions. Those in a grid then read this column."""
    args = tuple(inline_formulas(spec, arg, column) for arg in expr.args)
    if expr.op != "lookup":
        return replace(expr, args=args)
    table = spec.tables[expr.name]
    column = column if table.values.shape[1] > 1 else 0
    if formula := table.formula:
        return _substitute(formula.expr, {formula.entry: args[0], formula.column: Expr("number", number=column)})
    return replace(expr, args=args, number=column)


def inlined_levels(spec: Spec) -> tuple[Expr, ...]:
    """The level's expression for each weight of a code."""
    return tuple(inline_formulas(spec, spec.level, column) for column in range(spec.codebook.width))


def _substitute(expr: Expr, values: dict[str, Expr]) -> Expr:
    if expr.op == "name":
        return values[expr.name]
    return replace(expr, args=tuple(_substitute(arg, values) for arg in expr.args))
