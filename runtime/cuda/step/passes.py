"""The model itself: the calls that take some tokens through it.

A layer of a step is five launches, or six with experts:

    qkv (norm inside) -> attention -> out (+ residual) -> [router] -> gate and up (norm inside) -> down (+ residual)

Where a model norms or scales a block's result, a further launch adds that to the residual stream.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from qgen.codegen.arguments import PRODUCT, TYPE
from qgen.codegen.language.expressions import Array as HostArray
from qgen.codegen.step_arguments import ATTENTION, DENSE, PIECE, TILE_PLACES, WEIGHTING
from qgen.codegen.targets.cuda import step_kernels
from qgen.codegen.targets.cuda.kernels import Kernel
from qgen.runtime.arrays import Layout
from qgen.runtime.cuda.gpus import Gpu
from qgen.runtime.cuda.plan.attention import StepAttention, prompt_attention
from qgen.runtime.cuda.plan.dense import dense_launch
from qgen.runtime.cuda.plan.facts import is_worth_facts, knowing_members
from qgen.runtime.cuda.plan.launches import Launch
from qgen.runtime.cuda.plan.look_up import look_up_plan
from qgen.runtime.cuda.plan.rules import plan_for
from qgen.runtime.cuda.plan.surroundings import norm_launch
from qgen.runtime.cuda.step.calls import Call, Other, Product
from qgen.runtime.cuda.step.transformer import Array, FeedForward, Layer, Linear, Mixture, Tiles, Transformer
from qgen.runtime.problem import Problem, divide_up, round_up
from qgen.runtime.signatures import Signature

# Gives the address of so many bytes under a name: the same one again, if that is large enough.
Memory = Callable[[str, int], int]
MOST_REPLAYED_TOKENS = 1024  # of a prompt; with more, the GPU takes longer than the host needs to launch the pass
_NO_WINDOW = (1 << 31) - 1
_ATTENTION_FACTS = (
    *("q_bias", "k_bias", "v_bias", "q_norm", "sinks"),
    *("type", "vector_type", "heads", "key_heads", "rotated", "is_capped", "growth_period"),
)
_DENSE_FACTS = ("norm", "bias", "type", "matrix_type", "norm_type", "rows", "columns", "y_stride", "top_k", "weighting")
_TOKEN_FACTS = ("norm", "residual", "type", "norm_type", "residual_type", "y_type", "rows", "columns", "is_ragged")


class Pass(ABC):
    """`memory` must know "ids", "sequences" and "counters"; the last holds zeros."""

    def __init__(self, gpu: Gpu, model: Transformer, memory: Memory, tokens: int, dtype: str) -> None:
        self.gpu, self.model, self.tokens, self._memory, self._dtype = gpu, model, tokens, memory, dtype
        self.heads, self._of_norms = model.attention_heads, {"eps": model.eps, "gain_offset": model.gain_offset}
        self.h = self._array("h", "float32", model.width)
        self._qkv = self._array("qkv", dtype, (model.heads + 2 * model.key_heads) * model.head_size)
        self._attended = self._array("attended", dtype, model.heads * model.head_size)

    def calls(self, layers: Iterable[int] | None = None) -> Iterator[Call]:
        """From the ids to `h`, through all layers or through some."""
        if (scale := self.model.embedding_scale) == 1:
            yield self._embedding(self.h)
        else:
            yield self._embedding(rows := self._array("result", "float32", self.model.width))
            yield self._add_result(rows, scale, norm=None, residual=None)
        for number in range(len(self.model.layers)) if layers is None else layers:
            yield from self.layer(number)

    def layer(self, number: int) -> Iterator[Call]:
        h, layer = self.h, self.model.layers[number]
        yield self._product(
            [layer.q.weights, layer.k.weights, layer.v.weights], x=h, norm=layer.attention_norm, y=self._qkv
        )
        arguments = self._attention_arguments(number, layer)
        for launch in self._attention(arguments):
            yield self._other(launch, arguments, _ATTENTION_FACTS)
        yield from self._ending(layer.out, self._attended, layer.attention_result_norm)
        if block := layer.feed_forward:
            inner = self._array("inner", self._dtype, block.up.weights.shape[0])
            yield from self._gated(block, x=h, norm=layer.feed_forward_norm, y=inner)
            yield from self._ending(block.down, inner, layer.feed_forward_result_norm)
        yield from self._mixtures(layer.mixtures, layer.feed_forward_norm)

    def _ending(self, last: Linear, x: Array, norm: Array | None) -> Iterator[Call]:
        """A block's last product, whose result is added to h."""
        h, scale = self.h, self.model.result_scale
        if norm is None and scale == 1:
            yield self._product([last.weights], x=x, bias=last.bias, residual=h, y=h)
        else:
            result = self._array("result", "float32", self.model.width)
            yield self._product([last.weights], x=x, bias=last.bias, y=result)
            yield self._add_result(result, scale, norm, residual=h)

    def _mixtures(self, mixtures: Sequence[Mixture], norm: Array) -> Iterator[Call]:
        """All of them read h before any adds to it."""
        downs = []
        for number, mixture in enumerate(mixtures):
            top_k, experts = mixture.top_k, mixture.experts
            ids, mix = self._array(f"experts{number}", "int32", top_k), self._array(f"mix{number}", "float32", top_k)
            inner = self._array(f"inner{number}", self._dtype, top_k, experts.up.weights.shape[1])
            logits = self._array("router", "float32", round_up(mixture.router.layout.shape[0], 4))
            choice = {
                "ids": ids.pointer,
                "mix": mix.pointer,
                "top_k": top_k,
                "weighting": WEIGHTING.values.index(mixture.weighting),
            }
            yield self._dense(mixture.router, norm, logits, mixture.router_bias, **choice)
            yield from self._gated(
                experts, x=self.h.viewed(self.tokens, 1, self.model.width), ids=ids, norm=norm, y=inner
            )
            # A product with ids lets the next kernel start only after it has waited for them.
            settled = ("ids_are_settled", not self.gpu.is_emulated)
            inputs = {"x": inner, "ids": ids, "mix": mix, "bias": experts.down.bias, "residual": self.h}
            downs.append(self._product([experts.down.weights], None, settled, **inputs, y=self.h))
        yield from downs

    def _gated(self, block: FeedForward, y: Array, **inputs: Array) -> Iterator[Call]:
        gate, up, sums = block.gate, block.up, None
        if gate.weights.format is not up.weights.format:
            sums = self._array("gate", self._dtype, *y.layout.shape[1:])
            yield self._product([gate.weights], None, **inputs, y=sums)
        yield self._product([up.weights], block, **inputs, bias=up.bias, gate_bias=gate.bias, gate_sums=sums, y=y)

    @abstractmethod
    def _attention(self, arguments: Any) -> Sequence[Launch]:
        """Completes the arguments."""

    # ---- Single calls

    def _array(self, name: str, dtype: str, *shape: int) -> Array:
        layout = Layout.contiguous((self.tokens, *shape), dtype)
        return Array(self._memory(name, math.prod(layout.shape) * layout.item_bytes), layout)

    def _product(
        self,
        weights: list[Tiles],
        gated: FeedForward | None = None,
        *members: tuple[str, float],
        **operands: Array | None,
    ) -> Product:
        present = [(name, array) for name, array in operands.items() if array]
        signature = Signature(
            tuple((matrix.format, matrix.shape) for matrix in weights),
            tuple((name, array.layout) for name, array in present),
            gated.activation if gated else None,
        )
        matrices, pointers = [matrix.matrix for matrix in weights], [array.pointer for _, array in present]
        gate = gated.gate.weights if gated else weights[0]
        return Product(signature, (*self._of_norms.items(), *members), matrices, gate.matrix, pointers)

    def _other(self, launch: Launch, arguments: Any, facts: Iterable[str]) -> Other:
        """`facts` names the members that a large model's kernel is compiled for."""
        is_large = is_worth_facts(self.model.width**2)
        return Other(knowing_members(launch, arguments, facts) if is_large else launch, arguments)

    def _embedding(self, y: Array) -> Other:
        table, ids = self.model.embedding, self._array("ids", "int32").pointer
        sizes = {"columns": self.model.width, "tokens": self.tokens, "y": y.pointer}
        if isinstance(table, Tiles):
            (launch,) = look_up_plan(Problem(table.format, table.shape[0], self.model.width, self.tokens)).launches
            return Other(launch, PRODUCT(weights=table.matrix, ids=ids, id_bytes=4, rows=table.shape[0], **sizes))
        arguments = DENSE(x=ids, y_stride=self.model.width, **_dense_matrix(table), **sizes)
        return Other(Launch(step_kernels.LOOK_UP_DENSE, divide_up(self.tokens * self.model.width, 256)), arguments)

    def _by_token(self, kernel: Kernel, x: Array, norm: Array | None, y: Array, **members: float) -> Other:
        """For a kernel that takes a float32 token in each thread block."""
        width = self.model.width
        arguments = PRODUCT(x=x.pointer, x_stride=4 * width, y=y.pointer, **self._of_norms, **members)
        arguments.tokens, arguments.columns, arguments.rows = self.tokens, width, width
        if norm:
            arguments.norm, arguments.norm_type = norm.pointer, _type(norm)
        return self._other(norm_launch(kernel, self.tokens, width), arguments, _TOKEN_FACTS)

    def _add_result(self, result: Array, factor: float, norm: Array | None, residual: Array | None) -> Other:
        added_to = residual.pointer if residual else 0
        return self._by_token(step_kernels.ADD_RESULT, result, norm, self.h, factor=factor, residual=added_to)

    def _dense(self, matrix: Array, norm: Array, y: Array, bias: Array | None = None, **choice: int) -> Other:
        sizes = {"columns": self.model.width, "tokens": self.tokens, "y_stride": y.layout.shape[1]}
        arguments = DENSE(x=self.h.pointer, y=y.pointer, **_dense_matrix(matrix), **sizes, **self._of_norms, **choice)
        arguments.norm, arguments.norm_type, arguments.bias = norm.pointer, _type(norm), bias and bias.pointer
        arguments.counters = self._memory("counters", 0)
        return self._other(dense_launch(self.gpu, arguments), arguments, _DENSE_FACTS)

    def _attention_arguments(self, number: int, layer: Layer) -> Any:
        model = self.model
        vectors = {"q_bias": layer.q.bias, "k_bias": layer.k.bias, "v_bias": layer.v.bias}
        vectors |= {"q_norm": layer.q_norm, "k_norm": layer.k_norm, "sinks": layer.sinks}
        return ATTENTION(
            qkv=self._qkv.pointer,
            y=self._attended.pointer,
            sequences=self._memory("sequences", 0),
            counters=self._memory("counters", 0),
            frequencies=layer.rotation.frequencies.pointer,
            rotated=2 * layer.rotation.frequencies.layout.shape[0],
            turn_factor=layer.rotation.factor,
            type=_type(self._qkv),
            vector_type=_type(layer.attention_norm),
            heads=model.heads,
            key_heads=model.key_heads,
            layer=number,
            window=layer.window or _NO_WINDOW,
            scale=model.score_scale,
            growth=layer.rotation.growth,
            growth_period=layer.rotation.growth_period,
            is_capped=bool(model.score_cap),
            cap=model.score_cap,
            **self._of_norms,
            **{name: array.pointer for name, array in vectors.items() if array},
        )


class Step(Pass):
    """One token of every sequence."""

    def __init__(self, gpu: Gpu, model: Transformer, memory: Memory, sequences: int, attention: StepAttention) -> None:
        super().__init__(gpu, model, memory, sequences, "float32")
        self._plan, output = attention, model.output
        sizes = model.vocabulary, model.width, sequences
        is_rounded = isinstance(output, Tiles) and plan_for(gpu, Problem(output.format, *sizes)).int8
        self.logit_terms = 1 + is_rounded  # that add up to the logits (split_token.cuh)

    def logits(self) -> Iterator[Call]:
        """From `h` to "logits", which is [logit_terms][sequences][logits_stride] of float32."""
        model, x, norm = self.model, self.h, self.model.output_norm
        layout = Layout.contiguous((self.logit_terms * self.tokens, model.logits_stride), "float32")
        y = Array(self._memory("logits", 4 * math.prod(layout.shape)), layout)
        if not isinstance(model.output, Tiles):
            yield self._dense(model.output, norm, y)
            return
        y = y._replace(layout=layout._replace(shape=(layout.shape[0], model.vocabulary)))
        if self.logit_terms == 1:
            yield self._product([model.output], x=x, norm=norm, y=y)
            return
        split = self._array("split", "float32", 2, model.width).viewed(2 * self.tokens, model.width)
        product = self._product([model.output], x=split, y=y)
        loses = plan_for(self.gpu, product.signature.checked()[0]).int8  # twice the tokens may get another kernel
        yield self._by_token(step_kernels.split_token(model.output.format.rotation), x, norm, split, factor=loses)
        yield product

    def _attention(self, arguments: Any) -> Sequence[Launch]:
        arguments.scratch = self._memory(f"parts{self._plan.splits}", self._plan.scratch_bytes)
        arguments.splits, arguments.in_cluster = self._plan.splits, self._plan.launch.cluster > 1
        return [self._plan.launch]


class Piece(NamedTuple):
    """Neighbouring tokens of one prompt."""

    sequence: int
    position: int
    length: int


def padded_counts(counts: Sequence[int]) -> tuple[int, ...]:
    """The tokens that a pass multiplies for its pieces. A short prompt is padded, so that few graphs serve all."""
    if len(counts) > 1 or counts[0] > MOST_REPLAYED_TOKENS:
        return tuple(counts)
    return (32 if counts[0] <= 32 else round_up(counts[0], 64),)


class Reading(Pass):
    """Pieces of prompts of so many tokens, one after another. `inputs` gives what it reads from "ids" and "pieces"."""

    def __init__(self, gpu: Gpu, model: Transformer, memory: Memory, counts: Sequence[int]) -> None:
        super().__init__(gpu, model, memory, sum(counts), model.dtype)
        self._counts, self._launches = counts, prompt_attention(gpu, self.heads, counts)

    def calls(self, layers: Iterable[int] | None = None) -> Iterator[Call]:
        """By default it ends with the last layer's keys and values. Only a prompt's last token needs more."""
        last = len(self.model.layers) - 1
        yield from super().calls(range(last) if layers is None else layers)
        if layers is None:
            yield from islice(self.layer(last), 2)

    def inputs(self, pieces: Sequence[Piece], ids: Sequence[HostArray]) -> dict[str, HostArray]:
        structs, token, tile = [], 0, 0
        for sequence, position, count in pieces:
            structs.append(PIECE(sequence=sequence, position=position, count=count, first_token=token, first_tile=tile))
            token, tile = token + count, tile + divide_up(count, TILE_PLACES)
        padded = np.concatenate([*ids, np.zeros(self.tokens - token, int)], dtype=np.int32)
        return {"ids": padded, "pieces": np.frombuffer(b"".join(map(bytes, structs)), np.uint8)}

    def _attention(self, arguments: Any) -> Sequence[Launch]:
        tiles = sum(divide_up(count, TILE_PLACES) for count in self._counts)
        arguments.scratch = self._memory(
            "queries", self.heads.queries * tiles * step_kernels.head_tile(self.heads.size).bytes
        )
        arguments.pieces = self._memory("pieces", len(self._counts) * PIECE.size)
        arguments.piece_count, arguments.query_tiles = len(self._counts), tiles
        return self._launches


def _type(array: Array) -> int:
    return TYPE.values.index(array.layout.dtype)


def _dense_matrix(matrix: Array) -> dict[str, int]:
    return {"matrix": matrix.pointer, "matrix_type": _type(matrix), "rows": matrix.layout.shape[0]}
