"""Products and look-ups on the user's arrays."""

import math
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from qgen.codegen.cuda.decoder import Decoder
from qgen.codegen.errors import Error
from qgen.runtime.arguments import ACTIVATIONS, TYPES, type_name
from qgen.runtime.arrays import Kind, Layout, View, kind_of
from qgen.runtime.device import Device
from qgen.runtime.launcher import Launcher
from qgen.runtime.plans import Shape
from qgen.runtime.rules import plan_for
from qgen.runtime.variants import look_up_plan
from qgen.runtime.weights import MAX_LENGTH, Weights

ArrayT = TypeVar("ArrayT")
MAX_EXPERTS = 4096
_NO_POINTERS, _NO_LAYOUTS = (0, 0, 0), (None, None, None)


def matmul(
    x: ArrayT,
    weights: Weights,
    *,
    bias: ArrayT | None = None,
    gate: Weights | None = None,
    gate_bias: ArrayT | None = None,
    activation: str = "silu",
    batch_invariant: bool = False,
    stream: Any = None,
) -> ArrayT:
    """x @ W.T + bias, from [..., columns] to [..., rows], in x's dtype and kind of array.

    With `gate`, the result is multiplied by activation(x @ gate.T + gate_bias): "silu", "gelu" or "gelu_tanh".
    With `batch_invariant`, a token's result has the same bits in a batch of any size.
    torch and CuPy arrays are multiplied on their library's current stream, and PyCUDA arrays on `stream`.
    """
    result: ArrayT = _multiply(x, weights, None, bias, gate, gate_bias, activation, batch_invariant, stream)
    return result


def matmul_experts(
    x: ArrayT,
    weights: Weights,
    ids: ArrayT,
    *,
    bias: ArrayT | None = None,
    gate: Weights | None = None,
    gate_bias: ArrayT | None = None,
    activation: str = "silu",
    batch_invariant: bool = False,
    stream: Any = None,
) -> ArrayT:
    """Multiplies each token by the experts that it names: x [..., 1 or k, columns], ids [..., k] -> [..., k, rows].

    The weights are [experts, rows, columns], and biases [experts, rows]. The id -1 gives zeros. Any other id that names
    no expert is refused in a NumPy array, and gives NaN in one on the GPU. The options are those of `matmul`.
    """
    if ids is None:
        raise Error("matmul_experts needs an array of ids")
    result: ArrayT = _multiply(x, weights, ids, bias, gate, gate_bias, activation, batch_invariant, stream)
    return result


def embedding(ids: ArrayT, weights: Weights, *, dtype: Any = "float32", stream: Any = None) -> ArrayT:
    """The rows that the ids name, decoded: [...] -> [..., columns], in the kind of array that `ids` is.

    An id that names no row is refused in a NumPy array, and gives NaN in one on the GPU.
    """
    _check_weights(weights, 2)
    kind, device, name = kind_of(ids), weights.device, type_name(dtype)
    with device:
        handle = kind.stream(device, stream)
        pointer, layout, _owner = kind.view(checked_ids(ids, 0, weights.rows, "row"), device)
        launcher = _look_up_launcher(device, weights.decoder, weights.shape, layout, name)
        result, y = kind.empty(ids, (*layout.shape, weights.columns), name, device)
        if launcher:
            launcher(weights, weights, (0, pointer, 0, 0), y, handle, kind)
        finished: ArrayT = kind.finish(result, device)
    return finished


def _multiply(
    x: Any,
    weights: Weights,
    ids: Any,
    bias: Any,
    gate: Weights | None,
    gate_bias: Any,
    activation: str,
    invariant: bool,
    stream: Any,
) -> Any:
    _check_weights(weights, 2 if ids is None else 3)
    if gate is not None or gate_bias is not None:
        _check_gate(gate, weights, activation)
    kind, device = kind_of(x), weights.device
    if not device.is_current():  # rare, and entering it would take a tenth of a call's time
        with device:
            return _multiply(x, weights, ids, bias, gate, gate_bias, activation, invariant, stream)
    handle = kind.stream(device, stream)
    pointer, layout, _owner = kind.view(x, device)
    pointers, layouts = _NO_POINTERS, _NO_LAYOUTS
    if ids is not None or bias is not None or gate_bias is not None:
        others = {"ids": checked_ids(ids, -1, weights.shape[0], "expert"), "bias": bias, "gate_bias": gate_bias}
        pointers, layouts, _owners = zip(*[_view(kind, device, *other) for other in others.items()], strict=True)
    gating = activation if gate else None
    launcher, shape = _launcher(device, weights.decoder, weights.shape, gating, invariant, layout, *layouts)
    result, y = kind.empty(x, shape, layout.dtype, device)
    if launcher:
        launcher(weights, gate or weights, (pointer, *pointers), y, handle, kind)
    return kind.finish(result, device)


def _view(kind: Kind, device: Device, name: str, array: Any) -> View | tuple[int, None, None]:
    if array is None:
        return 0, None, None
    if (other := kind_of(array)) is not kind:
        raise Error(f"x is a {kind.name} array, so {name} must be one too, not a {other.name} array")
    return kind.view(array, device)


def _check_weights(weights: object, dimensions: int) -> None:
    if not isinstance(weights, Weights):
        raise Error(f"the weights must be a qgen.Weights, not {type(weights).__name__}")
    if len(weights.shape) != dimensions:
        wanted = "[rows, columns]" if dimensions == 2 else "[experts, rows, columns]"
        raise Error(f"this function takes weights of the shape {wanted}, not {list(weights.shape)}")


def _check_gate(gate: object, weights: Weights, activation: str) -> None:
    if not isinstance(gate, Weights):
        raise Error(f"a gated product needs `gate`, a qgen.Weights, not {type(gate).__name__}")
    if (gate.format, gate.shape, gate.device) != (weights.format, weights.shape, weights.device):
        raise Error(f"the gate and the weights need the same format, shape and device, but are {gate} and {weights}")
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise Error(f"unknown activation {activation!r}; there are {', '.join(ACTIVATIONS)}")


def checked_ids(ids: Any, lowest: int, count: int, what: str) -> Any:
    """Ids on the host can be checked without waiting for the GPU."""
    if not isinstance(ids, np.ndarray) or ids.dtype.kind not in "iu":
        return ids
    if (outside := ids[(ids < lowest) | (ids >= count)]).size:
        raise Error(f"the id {outside.flat[0]} names no {what}: there are {count}")
    return ids.astype(np.int32)


def _count(what: str, shape: tuple[int, ...]) -> int:
    if (count := math.prod(shape)) > MAX_LENGTH:
        raise Error(f"there are {count} {what}; the limit is {MAX_LENGTH}")
    return count


def _count_ids(ids: Layout) -> int:
    if ids.dtype not in ("int32", "int64"):
        raise Error(f"ids must be int32 or int64, not {ids.dtype}")
    return _count("ids", ids.shape)


@lru_cache(maxsize=4096)
def _launcher(
    device: Device,
    decoder: Decoder,
    weights: tuple[int, ...],
    activation: str | None,
    invariant: bool,
    x: Layout,
    ids: Layout | None,
    *biases: Layout | None,
) -> tuple[Launcher | None, tuple[int, ...]]:
    """Checks the arrays. Returns the result's shape too, and no launcher if that is empty."""
    *experts, rows, columns = weights
    if x.dtype not in TYPES:
        raise Error(f"x must be float32, float16 or bfloat16, not {x.dtype}")
    if x.shape[-1:] != (columns,):
        raise Error(f"the weights have {columns} columns, but x has the shape {list(x.shape)}")
    for bias in biases:
        if bias and (bias.shape, bias.dtype) != (weights[:-1], x.dtype):
            raise Error(f"a bias must be {x.dtype} {list(weights[:-1])}, not {bias.dtype} {list(bias.shape)}")
    if ids and (not ids.shape or x.shape[:-1] not in (ids.shape, (*ids.shape[:-1], 1))):
        raise Error(f"x is [..., 1 or k, columns] and ids [..., k], not {list(x.shape)} and {list(ids.shape)}")
    if experts and experts[0] > MAX_EXPERTS:
        raise Error(f"there are {experts[0]} experts; the limit is {MAX_EXPERTS}")
    tokens = _count_ids(ids) if ids else _count("tokens", x.shape[:-1])
    result = (*(ids.shape if ids else x.shape[:-1]), rows)
    if not tokens:
        return None, result
    shape = Shape(rows, columns, tokens, sum(experts), activation is not None)
    plan = plan_for(device.gpu, decoder, shape, bool(invariant))
    return Launcher(device, decoder.spec, plan, x.dtype, (x, ids, *biases), activation), result


@lru_cache(maxsize=4096)
def _look_up_launcher(
    device: Device, decoder: Decoder, weights: tuple[int, int], ids: Layout, dtype: str
) -> Launcher | None:
    if not (count := _count_ids(ids)):
        return None
    return Launcher(device, decoder.spec, look_up_plan(decoder, Shape(*weights, count)), dtype, (None, ids))
