"""A decoder of Llama's kind, as the kernels need to know it. It points at memory that someone else keeps."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from qgen.codegen.format import Format
from qgen.runtime.arrays import Layout
from qgen.runtime.cuda.plan.attention import Heads
from qgen.runtime.problem import round_up

MAX_HEAD_SIZE = 256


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


class Linear(NamedTuple):
    weights: Tiles
    bias: Array | None = None


class FeedForward(NamedTuple):
    """down(silu(gate(x)) * up(x)). For experts, the weights are stacks."""

    gate: Linear
    up: Linear
    down: Linear


class Mixture(NamedTuple):
    router: Array  # [experts, width]
    experts: FeedForward
    top_k: int
    weighting: str  # one of WEIGHTING's values


@dataclass(frozen=True)
class Layer:
    attention_norm: Array
    q: Linear
    k: Linear
    v: Linear
    out: Linear
    q_norm: Array | None
    k_norm: Array | None
    window: int | None  # the positions that a query sees, if not all
    feed_forward_norm: Array
    feed_forward: FeedForward | None
    mixtures: tuple[Mixture, ...]  # whose results are added; an expert that all tokens share is a mixture of one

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
    frequencies: Array  # float32 [head_size / 2]
    turn_factor: float  # of the rotated queries and keys
    score_scale: float
    eps: float
    dtype: str  # of a prompt's values between products; the residual stream, and all of a step, are float32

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
