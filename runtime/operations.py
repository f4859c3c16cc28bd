"""Products and look-ups on the user's arrays."""

import math
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from qgen.codegen.arguments import ACTIVATIONS, FLOAT_TYPES, OPERANDS
from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.runtime.arrays import Layout, kind_of, type_name
from qgen.runtime.device import Device
from qgen.runtime.launcher import Launcher
from qgen.runtime.problem import Problem
from qgen.runtime.weights import MAX_LENGTH, Weights

ArrayT = TypeVar("ArrayT")
MAX_EXPERTS = 4096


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
    _check_weights(weights, 2)
    operands = {"x": x, "bias": bias, "gate_bias": gate_bias}
    result: ArrayT = _multiply(operands, weights, gate, activation, batch_invariant, stream)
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
    _check_weights(weights, 3)
    operands = {"x": x, "ids": checked_ids(ids, -1, weights.shape[0], "expert"), "bias": bias, "gate_bias": gate_bias}
    result: ArrayT = _multiply(operands, weights, gate, activation, batch_invariant, stream)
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
        launcher = _look_up_launcher(device, weights.format, weights.shape, layout, name)
        result, y = kind.empty(ids, (*layout.shape, weights.columns), name, device)
        if launcher:
            launcher(weights.matrix, weights.matrix, (pointer,), y, handle, kind)
        finished: ArrayT = kind.finish(result, device)
    return finished


def _multiply(
    operands: dict[str, Any], weights: Weights, gate: Weights | None, activation: str, invariant: bool, stream: Any
) -> Any:
    """An operand that is absent is None."""
    if gate is not None or operands["gate_bias"] is not None:
        _check_gate(gate, weights, activation)
    x, device = operands["x"], weights.device
    if not device.is_current():  # rare, and entering it would take a tenth of a call's time
        with device:
            return _multiply(operands, weights, gate, activation, invariant, stream)
    kind = kind_of(x)
    handle = kind.stream(device, stream)
    pointers, layouts, owners = [], [], []
    for name, array in operands.items():
        if array is None:
            continue
        if array is not x and (other := kind_of(array)) is not kind:
            raise Error(f"x is a {kind.name} array, so {name} must be one too, not a {other.name} array")
        pointer, layout, owner = kind.view(array, device)
        pointers.append(pointer)
        layouts.append((name, layout))
        owners.append(owner)
    gating = activation if gate else None
    launcher, shape, dtype = _launcher(device, weights.format, weights.shape, gating, invariant, *layouts)
    result, y = kind.empty(x, shape, dtype, device)
    if launcher:
        launcher(weights.matrix, (gate or weights).matrix, pointers, y, handle, kind)
    return kind.finish(result, device)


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
    format: Format,
    weights: tuple[int, ...],
    activation: str | None,
    invariant: bool,
    *named: tuple[str, Layout],
) -> tuple[Launcher | None, tuple[int, ...], str]:
    """Checks the operands. Returns the result's shape and dtype too, and no launcher if the result is empty."""
    (*experts, rows, columns), layouts = weights, dict(named)
    x, ids = layouts["x"], layouts.get("ids")
    if x.dtype not in FLOAT_TYPES:
        raise Error(f"x must be float32, float16 or bfloat16, not {x.dtype}")
    if x.shape[-1:] != (columns,):
        raise Error(f"the weights have {columns} columns, but x has the shape {list(x.shape)}")
    for name, layout in named:
        if OPERANDS[name].axes == "rows" and (layout.shape, layout.dtype) != (weights[:-1], x.dtype):
            raise Error(f"{name} must be {x.dtype} {list(weights[:-1])}, not {layout.dtype} {list(layout.shape)}")
    if ids and (not ids.shape or x.shape[:-1] not in (ids.shape, (*ids.shape[:-1], 1))):
        raise Error(f"x is [..., 1 or k, columns] and ids [..., k], not {list(x.shape)} and {list(ids.shape)}")
    if experts and experts[0] > MAX_EXPERTS:
        raise Error(f"there are {experts[0]} experts; the limit is {MAX_EXPERTS}")
    tokens = _count_ids(ids) if ids else _count("tokens", x.shape[:-1])
    result = (*(ids.shape if ids else x.shape[:-1]), rows)
    if not tokens:
        return None, result, x.dtype
    plan = device.plan(Problem(format, rows, columns, tokens, sum(experts), activation, bool(invariant)))
    return Launcher(device, plan, x.dtype, layouts), result, x.dtype


@lru_cache(maxsize=4096)
def _look_up_launcher(
    device: Device, format: Format, weights: tuple[int, int], ids: Layout, dtype: str
) -> Launcher | None:
    if not (count := _count_ids(ids)):
        return None
    return Launcher(device, device.plan_look_up(Problem(format, *weights, tokens=count)), dtype, {"ids": ids})
