"""Layers on packed weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from qgen.codegen.errors import Error
from qgen.torch.dense_output import DenseOutputLayer
from qgen.torch.hooks import is_watched
from qgen.torch.operators import fused, ops
from qgen.torch.operators.backends import ACTIVATIONS, in_dtype
from qgen.torch.operators.products import Product
from qgen.torch.packed import Packed
from qgen.torch.stand_in import StandIn


def _checked(packed: object, dimensions: int) -> Packed:
    if not isinstance(packed, Packed) or len(packed.shape) != dimensions:
        raise Error(f"this layer takes a qgen.torch.Packed of {dimensions} dimensions, not {packed!r:.80}")
    return packed


class Linear(nn.Linear):
    """With `stands_for_conv1d`, the dense model has GPT-2's layer in this place, which keeps its weights transposed."""

    stands_for_conv1d = False

    def __init__(self, packed: Packed, bias: Tensor | None = None, *, stands_for_conv1d: bool = False) -> None:
        nn.Module.__init__(self)
        self.packed, self.stands_for_conv1d = _checked(packed, 2), stands_for_conv1d
        self.out_features, self.in_features = packed.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise Error(f"the bias must have the shape [{self.out_features}], not {list(bias.shape)}")
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias.to(packed.like.device))
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return StandIn(self.packed)

    def dense_weights(self) -> Tensor:
        return self.packed.dequantize()

    def dense(self) -> nn.Module:
        """The layer that this one stands for, with the decoded weights, frozen, and the same bias."""
        weights, rows, columns = self.dense_weights(), self.out_features, self.in_features
        with torch.device("meta"):
            layer: nn.Module = Conv1D(rows, columns) if self.stands_for_conv1d else nn.Linear(columns, rows)
        layer.weight = nn.Parameter(weights.T.contiguous() if self.stands_for_conv1d else weights, requires_grad=False)
        layer.bias = self.bias
        return layer.train(self.training)

    def bias_for(self, x: Tensor) -> Tensor | None:
        own = self._parameters  # a parametrized or pruned bias is not among them
        bias: Tensor | None = own["bias"] if "bias" in own else self.bias  # noqa: SIM401 (the attribute is slow)
        return None if bias is None else in_dtype(bias, x.dtype)

    def forward(self, input: Tensor) -> Tensor:
        packed: Any = self._modules["packed"]  # as attributes, a module's parts take a microsecond each
        data, format, shape = packed.operands()
        return ops.product(input, data, format, shape, self.bias_for(input))


class OutputLayer(Linear):
    """The layer that gives the logits. They are float32 whatever the input is, and its outliers do them no harm."""

    def forward(self, input: Tensor) -> Tensor:
        return ops.output_product(input, *self.packed.operands(), self.bias)

    def dense(self) -> nn.Module:
        weights = nn.Parameter(self.packed.dequantize(), requires_grad=False)
        return DenseOutputLayer(weights, self.bias).train(self.training)


class Embedding(nn.Embedding):
    """Its rows come in the dtype that its `Packed` was made with, or last moved to."""

    def __init__(self, packed: Packed) -> None:
        rows, columns = _checked(packed, 2).shape
        nn.Module.__init__(self)
        self.packed, self.num_embeddings, self.embedding_dim = packed, rows, columns
        self.padding_idx = self.max_norm = None
        self.norm_type, self.scale_grad_by_freq, self.sparse = 2, False, False

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return StandIn(self.packed)

    def dense(self) -> nn.Module:
        """The layer that this one stands for, with the decoded weights, frozen."""
        layer: nn.Module = nn.Embedding.from_pretrained(self.packed.dequantize())  # type: ignore[no-untyped-call]
        return layer.train(self.training)

    def forward(self, input: Tensor) -> Tensor:
        return ops.look_up(input, *self.packed.operands(), self.packed.like.dtype)


class ScaledEmbedding(Embedding):
    """Stands for a `dense_class` of transformers, whose rows are multiplied by `embed_scale`. PEFT reads that name."""

    def __init__(self, packed: Packed, embed_scale: float, dense_class: type[nn.Module]) -> None:
        super().__init__(packed)
        self.embed_scale, self.dense_class = embed_scale, dense_class

    def dense(self) -> nn.Module:
        with torch.device("meta"):
            layer: Any = self.dense_class(self.num_embeddings, self.embedding_dim, None, self.embed_scale)
        layer.weight = nn.Parameter(self.packed.dequantize(), requires_grad=False)
        layer.embed_scale = torch.tensor(self.embed_scale, device=layer.weight.device)
        trained: nn.Module = layer.train(self.training)
        return trained

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.embed_scale


def packed_product(x: Tensor, weights: Packed, gate: Packed | None = None, **options: Any) -> Tensor:
    data, format, shape = weights.operands()
    gate_data, gate_format, _ = gate.operands() if gate else (None, None, None)
    product = Product(x, [data], [format], [shape], gate=gate_data, gate_format=gate_format, **options)
    return fused.fused_product(product)


class LowRank(NamedTuple):
    """A LoRA adapter of every expert's "gate_up_proj" or "down_proj", in PEFT's layout."""

    target: str
    a: Tensor  # [experts x rank, columns]
    b: Tensor  # [rows, rank x experts]
    scaling: float

    def product(self, x: Tensor, ids: Tensor, experts: int) -> Tensor:
        """It goes through every expert's `a` and masks the others out, which needs no wait for the GPU."""
        is_chosen = ids[..., None, None] == torch.arange(experts, device=ids.device)
        narrow = torch.unflatten(x.to(self.a.dtype) @ self.a.T, -1, (experts, -1)).mT * is_chosen
        return (self.scaling * narrow.flatten(-2) @ self.b.T).to(x.dtype)


class DenseLayout(NamedTuple):
    """How a module of transformers keeps its experts' matrices."""

    is_transposed: bool = False
    is_interleaved: bool = False  # whether gate and up have their rows in turns, and not one below the other


_BIASES = "gate_bias", "up_bias", "down_bias"


class Experts(nn.Module):
    """A mixture of gated feed-forward experts, called as transformers calls its own.

    `biases` are those of gate, up and down, each [experts, rows]. `layout` is that of the dense experts that these
    stand for, which their adapters follow.
    """

    updates: tuple[LowRank, ...] = ()  # the adapters that act on this call
    layout = DenseLayout()

    def __init__(
        self,
        gate: Packed,
        up: Packed,
        down: Packed,
        activation: str = "silu",
        biases: Sequence[Tensor] = (),
        *,
        layout: DenseLayout = layout,
    ) -> None:
        super().__init__()
        self.gate, self.up, self.down = (_checked(packed, 3) for packed in (gate, up, down))
        if gate.shape != up.shape or down.shape[::2] != up.shape[:2]:
            raise Error(f"gate, up and down do not fit together: {gate.shape}, {up.shape}, {down.shape}")
        if activation not in ACTIVATIONS:
            raise Error(f"unknown activation {activation!r}; there are {', '.join(ACTIVATIONS)}")
        shapes = [packed.shape[:2] for packed in (gate, up, down)]
        if biases and [tuple(bias.shape) for bias in biases] != shapes:
            raise Error(f"the biases of gate, up and down must have the shapes {shapes}")
        self.num_experts, self.activation, self.layout = up.shape[0], activation, layout
        for name, bias in zip(_BIASES, biases, strict=False):
            is_parameter = isinstance(bias, nn.Parameter)
            setattr(self, name, bias if is_parameter else nn.Parameter(bias.to(up.like.device).contiguous()))

    @property
    def biases(self) -> list[Any]:
        """All three, or none."""
        return [self._parameters[name] for name in _BIASES if name in self._parameters]

    @property
    def gate_up_proj(self) -> Tensor:
        experts, rows, columns = self.up.shape
        return StandIn(self.up, (experts, columns, 2 * rows) if self.is_transposed else (experts, 2 * rows, columns))

    @property
    def down_proj(self) -> Tensor:
        experts, rows, columns = self.down.shape
        return StandIn(self.down, (experts, columns, rows) if self.is_transposed else (experts, rows, columns))

    @property
    def is_transposed(self) -> bool:
        """PEFT reads this name."""
        return self.layout.is_transposed

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[tokens, columns], and the ids and weights [tokens, k] of each token's experts."""
        x, ids = hidden_states.unsqueeze(-2), top_k_index
        gate_bias, up_bias, down_bias = [in_dtype(bias, x.dtype) for bias in self.biases] or (None, None, None)
        if changes := self._changes("gate_up_proj", x, ids):
            change = torch.stack(changes).sum(dim=0)
            in_turns = change[..., ::2], change[..., 1::2]
            of_gate, of_up = in_turns if self.layout.is_interleaved else change.chunk(2, dim=-1)
            gate = ops.product(x, *self.gate.operands(), gate_bias, ids)
            up = ops.product(x, *self.up.operands(), up_bias, ids)
            inner = ACTIVATIONS[self.activation](gate + of_gate, up + of_up)
        else:
            biases = {"bias": up_bias, "gate_bias": gate_bias}
            inner = packed_product(x, self.up, self.gate, ids=ids, activation=self.activation, **biases)
        if changes := self._changes("down_proj", inner, ids):
            each = sum(changes, packed_product(inner, self.down, ids=ids, bias=down_bias))
            y = (each * top_k_weights.unsqueeze(-1)).sum(dim=-2)
        else:
            y = packed_product(inner, self.down, ids=ids, bias=down_bias, mix=top_k_weights)
        return y.to(hidden_states.dtype)

    def _changes(self, target: str, x: Tensor, ids: Tensor) -> list[Tensor]:
        return [update.product(x, ids, self.num_experts) for update in self.updates if update.target == target]


class GatedMlp(nn.Module):
    """Stands for a Llama-style feed-forward block, and keeps its layers under their names."""

    def __init__(self, gate_proj: nn.Module, up_proj: nn.Module, down_proj: nn.Module, activation: str) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj, self.activation = gate_proj, up_proj, down_proj, activation

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj, self.up_proj
        if type(gate) is Linear and type(up) is Linear and not is_watched(gate) and not is_watched(up):
            biases = {"bias": up.bias_for(x), "gate_bias": gate.bias_for(x)}
            inner = packed_product(x, up.packed, gate.packed, activation=self.activation, **biases)
        else:  # an adapter or a hook must see each layer called
            inner = ACTIVATIONS[self.activation](gate(x), up(x))
        y: Tensor = self.down_proj(inner)
        return y
