"""A decoder of Llama's kind, as the kernels need to know it. It points at memory that someone else keeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from qgen.codegen.format import Format
from qgen.codegen.lowering.tile import TILE_ROWS
from qgen.codegen.targets.cuda.target import CUDA
from qgen.runtime.arrays import Layout
from qgen.runtime.cuda.plan.attention import Heads
from qgen.runtime.problem import round_up
from qgen.runtime.weights import from_strip

MAX_HEAD_SIZE = 256
NO_ADDRESS = 256  # of any array where only the kernels are wanted; to those, 0 would mean that it is absent


class Array(NamedTuple):
    """Contiguous numbers on the device, aligned to 16 bytes."""

    pointer: int
    layout: Layout

    def viewed(self, *shape: int) -> "Array":
        return Array(self.pointer, Layout.contiguous(shape, self.layout.dtype))


class Tiles(NamedTuple):
    """Quantized weights."""

    format: Format
    shape: tuple[int, ...]
    matrix: Any  # the struct

    def cut(self, rows: Sequence[int]) -> list["Tiles"]:
        """A single matrix as several, of so many rows each. Those must be whole strips."""
        decoder, columns, firsts = CUDA.lower(self.format), self.shape[1], accumulate(rows, initial=0)
        return [
            Tiles(self.format, (count, columns), from_strip(self.matrix, first // TILE_ROWS, decoder, columns))
            for count, first in zip(rows, firsts, strict=False)
        ]


class Linear(NamedTuple):
    weights: Tiles
    bias: Array | None = None


class FeedForward(NamedTuple):
    """down(up(x) under gate(x)). For experts, the weights are stacks."""

    gate: Linear
    up: Linear
    down: Linear
    activation: str = "silu"


class Mixture(NamedTuple):
    router: Array  # [experts, width]
    experts: FeedForward
    top_k: int
    weighting: str  # one of WEIGHTING's values
    router_bias: Array | None = None


class Rotation(NamedTuple):
    """Of the first values of each query and key."""

    frequencies: Array  # float32, one for each pair
    factor: float  # of the rotated values
    growth: float = 0  # a query is multiplied by 1 + growth * log(1 + its position // growth_period)
    growth_period: int = 0  # 0 for no growth


@dataclass(frozen=True)
class Layer:
    attention_norm: Array
    q: Linear
    k: Linear
    v: Linear
    out: Linear
    q_norm: Array | None
    k_norm: Array | None
    rotation: Rotation
    window: int | None  # the positions that a query sees, if not all
    feed_forward_norm: Array
    feed_forward: FeedForward | None
    mixtures: tuple[Mixture, ...]  # whose results are added; an expert that all tokens share is a mixture of one
    sinks: Array | None = None
    attention_result_norm: Array | None = None
    feed_forward_result_norm: Array | None = None  # only without mixtures

    @property
    def kind(self) -> object:
        """It is equal for layers that launch the same kernels."""
        return _without_pointers(tuple(vars(self).values()))


@dataclass(frozen=True)
class Transformer:
    embedding: Tiles | Array
    layers: tuple[Layer, ...]
    output_norm: Array
    output: Tiles | Array
    heads: int
    key_heads: int
    head_size: int
    score_scale: float
    eps: float
    dtype: str  # of a prompt's values between products; the residual stream, and all of a step, are float32
    gain_offset: float = 0  # what is added to the gains of every norm
    embedding_scale: float = 1
    result_scale: float = 1  # of what each block adds to the residual stream; only without mixtures
    score_cap: float = 0  # if not 0, a score s becomes cap * tanh(s / cap)
    logit_divisor: float = 0  # 0 for none
    logit_cap: float = 0

    @property
    def width(self) -> int:
        return self.output_norm.layout.shape[0]

    @property
    def vocabulary(self) -> int:
        return (self.output.shape if isinstance(self.output, Tiles) else self.output.layout.shape)[0]

    @property
    def attention_heads(self) -> Heads:
        return Heads(self.heads, self.key_heads, self.head_size)

    @property
    def logits_stride(self) -> int:
        """The floats of a sequence's logits: whole words of one bit a token."""
        return round_up(self.vocabulary, 32)

    @cached_property
    def unlike_layers(self) -> list[int]:
        """One of each kind."""
        return sorted({layer.kind: number for number, layer in enumerate(self.layers)}.values())


def _without_pointers(part: object) -> object:
    if isinstance(part, Array | Tiles):
        return part.layout if isinstance(part, Array) else (part.format, part.shape)
    return tuple(map(_without_pointers, part)) if isinstance(part, tuple) else part
