"""Takes expressions apart into factors and terms, and puts them together again."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce

from qgen.codegen.language.expressions import Expr
from qgen.codegen.language.spec import Spec


def number(value: int | float) -> Expr:
    return Expr("number", number=value)


ZERO, ONE, MINUS_ONE = number(0), number(1), number(-1)


def product(parts: Iterable[Expr]) -> Expr:
    parts = [part for part in parts if part != ONE]
    return ZERO if ZERO in parts else reduce(lambda a, b: Expr("mul", (a, b)), parts or [ONE])


def total(parts: Iterable[Expr]) -> Expr:
    return reduce(lambda a, b: Expr("add", (a, b)), [part for part in parts if part != ZERO] or [ZERO])


def factors(expr: Expr) -> list[Expr]:
    """Expressions whose product is `expr`."""
    if expr.op == "mul":
        return [factor for arg in expr.args for factor in factors(arg)]
    if expr.op == "neg":
        return [MINUS_ONE, *factors(expr.args[0])]
    if expr.op == "div":
        return [*factors(expr.args[0]), *(Expr("div", (ONE, factor)) for factor in factors(expr.args[1]))]
    return [] if expr == ONE else [expr]


def terms(expr: Expr) -> list[Expr]:
    """Expressions whose sum is `expr`."""
    if expr.op == "add":
        return [term for arg in expr.args for term in terms(arg)]
    if expr.op == "sub":
        return [*terms(expr.args[0]), *(Expr("neg", (term,)) for term in terms(expr.args[1]))]
    return [expr]


def factored(expr: Expr) -> Expr:
    """The sum with the factors that all its terms have taken out: `d*s + d` becomes `d * (s + 1)`."""
    rests, common = [factors(term) for term in terms(expr)], []
    for factor in list(rests[0]):
        if factor.names() and len(rests) > 1 and all(factor in rest for rest in rests):
            common.append(factor)
            for rest in rests:
                rest.remove(factor)
    return product([*common, total(map(product, rests))]) if common else expr


def substituted(spec: Spec, expr: Expr, values: Mapping[str, int | float]) -> Expr:
    """The expression with numbers in place of some fields, and without the terms that they make zero."""
    if not expr.names() & set(values):
        return expr
    if expr.op == "name":
        return number(values[expr.name])
    args = tuple(substituted(spec, arg, values) for arg in expr.args)
    if expr.op == "mul":
        return product(args)
    if expr.op == "add":
        return total(args)
    if expr.op == "sub" and args[1] == ZERO:
        return args[0]
    if expr.op == "div" and args[0] == ZERO:
        return ZERO
    result = replace(expr, args=args)
    reads_a_grid = expr.op == "lookup" and spec.tables[expr.name].values.shape[1] > 1
    if all(arg.op == "number" for arg in args) and not reads_a_grid:
        return number(spec.evaluate(result, {}).item())
    return result


def split_level(level: Expr, code_names: set[str]) -> tuple[Expr, Expr, Expr]:
    """A gain, a core and a shift with `level = gain * core + shift`. Only the core reads the code's fields."""
    coded = [arg for arg in level.args if arg.names() & code_names]
    if level.names() <= code_names or len(coded) != 1 or level.op not in ("add", "sub", "mul", "div", "neg"):
        return ONE, level, ZERO
    if level.op == "div" and coded[0] is level.args[1]:
        return ONE, level, ZERO
    gain, core, shift = split_level(coded[0], code_names)
    other = next((arg for arg in level.args if arg is not coded[0]), MINUS_ONE)
    if level.op in ("mul", "div", "neg"):
        other = Expr("div", (ONE, other)) if level.op == "div" else other
        return product([gain, other]), core, product([shift, other])
    if level.op == "add":
        return gain, core, total([shift, other])
    if other is level.args[1]:
        return gain, core, total([shift, product([MINUS_ONE, other])])
    return product([MINUS_ONE, gain]), core, total([other, product([MINUS_ONE, shift])])
