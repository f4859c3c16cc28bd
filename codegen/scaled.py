"""Derives from a format the one whose rows each carry a further factor."""

from functools import lru_cache
from itertools import count

from qgen.codegen.format import Format, format_from_source
from qgen.codegen.language.expressions import Expr, is_float
from qgen.codegen.language.spec import Source
from qgen.codegen.language.syntax import parse


@lru_cache(maxsize=64)
def with_row_factor(base: Format) -> Format:
    """A row of the result is a float32, and then a row of `base`, whose weights the float multiplies.

    The result keeps the name of `base`, so that the same tuning applies, but it has no GGUF type id.
    """
    names = (f"factor{number or ''}" for number in count())
    factor = Expr("name", name=next(name for name in names if name not in base.fields and name not in base.tables))
    replacements = {"id": "", "scale": f"scale {_times(factor, base.scale, base.float_names)}"}
    if base.offset:
        replacements["offset"] = f"offset {_times(factor, base.offset, base.float_names)}"
    lines = base.source.text.split("\n")
    for statement in parse(base.source.text):
        if statement.kind in replacements:
            lines[statement.at.line - 1] = replacements[statement.kind]
    opening = [f"# {base.name}, with a factor for each row.", f"field {factor} f32 per row"]
    return format_from_source(Source("\n".join(opening + lines), base.source.tables), f"{base.name} with a row factor")


def _times(factor: Expr, expr: Expr, float_names: frozenset[str]) -> Expr:
    """The factor goes to the very front of a product, where the kernels look for what a whole row shares."""
    if expr.op == "mul" and is_float(expr, float_names):
        return Expr("mul", (_times(factor, expr.args[0], float_names), expr.args[1]))
    return Expr("mul", (factor, expr))
