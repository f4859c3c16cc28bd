"""What a back end is asked to compute, and its answer on how."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from qgen.codegen.format import Format
from qgen.codegen.lowering.tile import TILE_COLUMNS, TILE_ROWS


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return divide_up(a, multiple) * multiple


class Segment(NamedTuple):
    """One of the matrices whose results stand side by side."""

    format: Format
    rows: int

    @property
    def strips(self) -> int:
        return divide_up(self.rows, TILE_ROWS)


class Problem(NamedTuple):
    """A product, without its data. With experts, each (token, id) pair counts as a token."""

    format: Format
    rows: int
    columns: int
    tokens: int
    experts: int = 0
    activation: str | None = None  # of the gate, if there is one
    invariant: bool = False  # whether a token must get the same bits whatever the number of tokens
    beside: tuple[Segment, ...] = ()  # further matrices, which multiply the same tokens
    operands: frozenset[str] = frozenset()  # the names of the optional ones that are present
    top_k: int = 1  # the experts of a token
    shares_inputs: bool = False  # whether it is known that all of those get the same input
    dtypes: tuple[tuple[str, str], ...] = ()  # of each operand, x and y among them, or nothing if they are not known
    is_ragged: bool = False  # whether y, or an operand like it, has a token that is not aligned to 4 values

    @property
    def segments(self) -> tuple[Segment, ...]:
        return Segment(self.format, self.rows), *self.beside

    @property
    def sharing(self) -> int:
        """The neighbouring tokens that are known to have the same input."""
        return self.top_k if self.shares_inputs else 1

    @property
    def gated(self) -> bool:
        """Whether the product computes a gate's sums as well as its own."""
        return self.activation is not None and "gate_sums" not in self.operands

    @property
    def is_in_a_model(self) -> bool:
        """Whether it stands in a model's chain of unlike products, as a norm or a residual shows."""
        return bool(self.operands & {"norm", "residual"})

    @property
    def strips(self) -> int:
        """The runs of 16 rows, in all segments."""
        return divide_up(self.rows, TILE_ROWS) + sum(segment.strips for segment in self.beside)

    @property
    def all_strips(self) -> int:
        """With those of the gate."""
        return self.strips << self.gated

    @property
    def panels(self) -> int:
        """The runs of 256 columns."""
        return divide_up(self.columns, TILE_COLUMNS)

    @property
    def unchosen_share(self) -> float:
        """Of the experts, by one token."""
        return max(0, 1 - self.top_k / self.experts)

    @property
    def experts_in_use(self) -> float:
        """On average, if each token picks its experts at random."""
        return self.experts * (1 - math.pow(self.unchosen_share, self.tokens / self.top_k))

    def token_tiles(self, tile_tokens: int) -> int:
        """The most that can be needed: each expert in use may leave one tile partly empty."""
        if not self.experts:
            return divide_up(self.tokens, tile_tokens)
        return (self.tokens + min(self.experts, self.tokens) * (tile_tokens - 1)) // tile_tokens


@dataclass(frozen=True, eq=False)
class Plan:
    problem: Problem
    launches: tuple[Any, ...]  # only the back end that planned them reads these
    int8: bool  # whether the tokens are rounded to int8 for any segment, or only to f16
    members: tuple[Mapping[str, int], ...]  # of each segment's struct Product, those that the planner decides
    scratch_bytes: int = 0


class ScratchLayout:
    """Lays arrays out one after another."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> int:
        start = round_up(self.size, 256)
        self.size = start + size
        return start
