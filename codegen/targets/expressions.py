"""A spec's expressions as source text that computes what the interpreter does, in 32 bits wherever that is enough."""

import math
from dataclasses import replace

import numpy as np

from qgen.codegen.language.expressions import SYMBOLS, Array, Expr, is_float
from qgen.codegen.language.fields import Field, every_value
from qgen.codegen.language.spec import Spec
from qgen.codegen.lowering.codes import as_words
from qgen.codegen.targets.target import Target


def variable(field: Field) -> str:
    """The prefix keeps a user's name clear of keywords and macros."""
    return f"f_{field.name}"


def value_of(field: Field, raw: str) -> str:
    """A float, or the low 32 bits of an integer."""
    if field.is_float:
        return f"as_float({raw})" if field.type == "f32" else f"from_{field.type}({raw})"
    return f"sign_extend({raw}, {field.bits})" if field.is_signed else raw


class Emitter:
    """Integers are computed unsigned, so that they wrap; only operations that need the true value look at signs."""

    def __init__(self, spec: Spec, target: Target) -> None:
        self.spec, self._target = spec, target
        self.arrays: dict[str, list[int]] = {}  # the tables that the code reads from global memory; floats as bits
        self._widths: dict[Expr, int] = {}

    def as_float(self, expr: Expr) -> str:
        if not expr.names():
            value = self.spec.evaluate(expr, {}).astype(np.float32)
            return f"{value}f" if np.isfinite(value) else f"as_float({value.view(np.uint32):#x}u)"
        if not is_float(expr, self.spec.float_names):
            return f"float({self._exact(expr)})"
        if expr.op == "name":
            return variable(self.spec.fields[expr.name])
        if expr.op == "lookup":
            return f"as_float(uint32_t({self._look_up(expr)}))"
        if expr.op == "pow2":
            return f"pow2({self._exact(expr.args[0])})"
        args = [self.as_float(arg) for arg in expr.args]
        if expr.op in ("neg", "abs"):
            return f"(-({args[0]}))" if expr.op == "neg" else f"magnitude({args[0]})"
        if expr.op == "div":
            inverse = self._exact_inverse(expr.args[1])
            return f"({args[0]} * {inverse}f)" if inverse else f"quotient({args[0]}, {args[1]})"
        return f"({args[0]} {SYMBOLS[expr.op]} {args[1]})"

    def _exact_inverse(self, divisor: Expr) -> np.float32 | None:
        """That of a constant power of two, as a factor that gives the quotient's own bits."""
        if divisor.names():
            return None
        fraction, exponent = math.frexp(value := float(self.spec.evaluate(divisor, {})))
        return np.float32(1 / value) if abs(fraction) == 0.5 and abs(exponent) < 126 else None

    def low_bits(self, expr: Expr, bits: int = 32) -> str:
        kind = f"uint{bits}_t"
        if not expr.names():
            value = int(self.spec.evaluate(expr, {})) % (1 << bits)
            return (f"{value:#x}" if value > 9999 else str(value)) + self._target.suffixes[bits]
        first = expr.args[0] if expr.args else expr
        match expr.op:
            case "name":
                name = variable(self.spec.fields[expr.name])
                return name if bits == 32 else f"{kind}(int32_t({name}))"
            case "add" | "sub" if first.op == "bytesum" and bits == 32:  # the instruction adds for free
                addend = expr.args[1] if expr.op == "add" else Expr("neg", expr.args[1:])
                return f"bytesum({self.low_bits(first.args[0])}, {self.low_bits(addend)})"
            case "bytesum":
                return f"{kind}(bytesum({self.low_bits(first)}, 0))"
            case "neg":
                return f"(0 - {self.low_bits(first, bits)})"
            case "abs":
                return f"{kind}(magnitude({self._exact(first)}))"
            case "pow":
                return f"power({kind}({self.low_bits(first, bits)}), uint64_t({self._exact(expr.args[1])}))"
            case "floordiv" | "mod":
                return f"{kind}(floor_{expr.op[-3:]}({self._exact(*expr.args)}))"
            case "lookup":
                return f"{kind}({self._look_up(expr)})"
            case "left":
                return f"shift_left({kind}({self.low_bits(first, bits)}), {self.low_bits(expr.args[1])})"
            case "right":
                return f"{kind}(shift_right({self._exact(first)}, {self.low_bits(expr.args[1])}))"
        return f"({self.low_bits(first, bits)} {SYMBOLS[expr.op]} {self.low_bits(expr.args[1], bits)})"

    def _exact(self, *exprs: Expr) -> str:
        """Their true values, as arguments of one signed type."""
        for expr in exprs:
            if expr not in self._widths:
                self._measure(expr, every_value(self.spec.fields_of(expr)))
        width = max(self._widths[expr] for expr in exprs)
        return ", ".join(f"int{width}_t({self.low_bits(expr, width)})" for expr in exprs)

    def _measure(self, expr: Expr, values: dict[str, Array]) -> Array:
        """Notes the bits that each part needs, in one pass over all values of the fields."""
        args = {f"#{n}": self._measure(arg, values) for n, arg in enumerate(expr.args)}
        result = self.spec.evaluate(replace(expr, args=tuple(Expr("name", name=name) for name in args)), values | args)
        self._widths[expr] = 32 if result.min() > -(1 << 31) and result.max() < 1 << 31 else 64
        return result

    def _look_up(self, expr: Expr) -> str:
        name, index, table = expr.name, self.low_bits(expr.args[0]), self.spec.tables[expr.name].values
        values = table.ravel().view(np.int32) if table.dtype == np.float32 else table.ravel()
        if (width := table.shape[1]) > 1:
            index = f"{width}u * {index} + {expr.number}u"
        if len(values) <= 16 and np.array_equal(values, values.astype(np.int8)):
            words = ", ".join(
                f"{word:#010x}u" for word in as_words(np.pad(values.astype(np.int8), (0, 16 - len(values))))
            )
            return f"byte_of_sixteen({{{words}}}, {index})"
        # Lanes with no strip to work on decode whatever their ring holds, and a trit's bits may then read 3.
        self.arrays[f"t_{name}"] = values.tolist()
        return f"t_{name}[smaller({index}, {len(values) - 1}u)]"
