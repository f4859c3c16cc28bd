"""Launch plans: plain data that says which kernels make a product, and how they are launched."""

from dataclasses import dataclass
from typing import NamedTuple

from qgen.codegen.cuda.kernels import Kernel
from qgen.codegen.cuda.tile import TILE_COLUMNS, TILE_ROWS


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return divide_up(a, multiple) * multiple


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int = 256
    shared_bytes: int = 0  # that the kernel uses
    idle_bytes: int = 0  # of shared memory, which a GPU reserves as well, so that fewer thread blocks fit


class Shape(NamedTuple):
    """A product. With experts, each (token, id) pair counts as a token."""

    rows: int
    columns: int
    tokens: int
    experts: int = 0
    gated: bool = False

    @property
    def strips(self) -> int:
        return divide_up(self.rows, TILE_ROWS)

    @property
    def all_strips(self) -> int:
        """With those of the gate."""
        return self.strips << self.gated

    @property
    def blocks(self) -> int:
        return divide_up(self.columns, TILE_COLUMNS)

    def token_tiles(self, tile_tokens: int) -> int:
        """The most that can be needed: each expert in use may leave one tile partly empty."""
        if not self.experts:
            return divide_up(self.tokens, tile_tokens)
        return (self.tokens + min(self.experts, self.tokens) * (tile_tokens - 1)) // tile_tokens


@dataclass(frozen=True, eq=False)
class Plan:
    """The launches of one product, the numbers that they share, and the layout of their scratch memory."""

    shape: Shape
    launches: tuple[Launch, ...]
    int8: bool  # whether activations are rounded to int8, or to f16
    tile_tokens: int = 1
    splits: int = 1
    shares: int = 1
    teams: int = 1
    stages: int = 0
    early: bool = False
    token_scales_at: int = 0
    partials_at: int = 0
    routes_at: int = 0
    scratch_bytes: int = 0
