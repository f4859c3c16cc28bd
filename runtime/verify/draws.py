"""Draws products from the shapes of real models, so that a benchmark shows what nobody has tuned for."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from qgen.codegen.errors import Error
from qgen.codegen.format import Format, built_in_data

_MOST_TOKENS, _STRETCHES = 4100, 9  # one count is drawn from each stretch of a logarithmic scale
_CROSSINGS = (1, 8, 16, 17)  # where one kernel gives way to another
_MOST_RESULTS = 1 << 28  # of one product; a timed run keeps at least eight


class Shape(NamedTuple):
    part: str  # the model, and the matrix's role in it
    rows: int
    columns: int
    experts: int = 0
    top_k: int = 1


class Draw(NamedTuple):
    format: Format
    shape: Shape
    tokens: list[int]


def real_shapes() -> list[Shape]:
    """Each shape once, named after the first model that has it."""
    shapes: dict[tuple[int, ...], Shape] = {}
    for model, sizes in built_in_data("shapes.toml")["models"].items():
        width, routing = sizes["width"], (sizes.get("experts", 0), sizes.get("top_k", 1))
        for role, *matrix in (
            ("queries", sizes["queries"], width),
            ("keys", sizes["keys"], width),
            ("attention's output", width, sizes["queries"]),
            ("up", sizes["inner"], width, *routing),
            ("down", width, sizes["inner"], *routing),
            ("output layer", sizes["vocabulary"], width),
        ):
            shape = Shape(f"{model}, {role}", *matrix)
            shapes.setdefault(shape[1:], shape)
    return list(shapes.values())


def draw(count: int, seed: int, formats: Sequence[Format]) -> list[Draw]:
    """Different shapes, each with one of the formats whose blocks fit it."""
    rng = random.Random(seed)
    fitting = {shape: own for shape in real_shapes() if (own := [f for f in formats if shape.columns % f.block == 0])}
    if count > len(fitting):
        raise Error(f"cannot draw {count} shapes: {len(fitting)} fit these formats")
    return [Draw(rng.choice(fitting[shape]), shape, _tokens(rng, shape)) for shape in rng.sample(list(fitting), count)]


def _tokens(rng: random.Random, shape: Shape) -> list[int]:
    most = min(_MOST_TOKENS, _MOST_RESULTS // (shape.rows * shape.top_k))
    drawn = (round(math.exp(math.log(most) * (stretch + rng.random()) / _STRETCHES)) for stretch in range(_STRETCHES))
    return sorted({*_CROSSINGS, *drawn})
