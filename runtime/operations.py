"""Products and look-ups on the user's arrays."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from qgen.codegen.arguments import ACTIVATIONS
from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.runtime.arrays import Kind, Layout, kind_of, type_name
from qgen.runtime.device import Device
from qgen.runtime.launcher import Launcher
from qgen.runtime.problem import Problem
from qgen.runtime.signatures import MAX_SEGMENTS, Signature, check_eps, count_ids
from qgen.runtime.weights import Weights

ArrayT = TypeVar("ArrayT")


def matmul(
    x: ArrayT,
    weights: Weights | Sequence[Weights],
    *,
    norm: ArrayT | None = None,
    eps: float = 1e-5,
    bias: ArrayT | None = None,
    gate: Weights | None = None,
    gate_bias: ArrayT | None = None,
    activation: str = "silu",
    residual: ArrayT | None = None,
    out: ArrayT | None = None,
    batch_invariant: bool = False,
    stream: Any = None,
) -> ArrayT:
    """x @ W.T + bias, from [..., columns] to [..., rows], in x's dtype and kind of array.

    Several weights, of any formats, are multiplied in one launch, and their results stand side by side.
    With `norm`, each token is first divided by the root of its mean square plus `eps`, and multiplied by those gains.
    With `gate`, the result is multiplied by activation(x @ gate.T + gate_bias): "silu", "gelu" or "gelu_tanh".
    "clamped_swiglu" gives (clip(result, -7, 7) + 1) * g * sigmoid(1.702 * g), where g is that gate, but at most 7.
    `residual` is added last. `out` takes the result, in its own dtype; it may be the residual, or any other input.
    With `batch_invariant`, a token's result has the same bits in a batch of any size.
    torch and CuPy arrays are multiplied on their library's current stream, and PyCUDA arrays on `stream`.
    """
    segments = _checked_segments(weights) if isinstance(weights, list | tuple) else (_checked(weights, 2),)
    operands = {"x": x, "norm": norm, "bias": bias, "gate_bias": gate_bias, "residual": residual}
    result: ArrayT = _multiply(operands, out, segments, gate, activation, eps, batch_invariant, stream)
    return result


def plain_launcher(x: ArrayT, weights: Weights, bias: ArrayT | None) -> tuple[Launcher | None, tuple[int, ...]]:
    """What `matmul` would launch with no option but a bias, and the shape of its result."""
    device = _checked(weights, 2).device
    _, layouts, _ = views(kind_of(x), device, {"x": x, "bias": bias})
    launcher, y = _launcher(device, (weights.description,), None, 0.0, False, (), *layouts)
    return launcher, y.shape


def matmul_experts(
    x: ArrayT,
    weights: Weights,
    ids: ArrayT,
    *,
    norm: ArrayT | None = None,
    eps: float = 1e-5,
    bias: ArrayT | None = None,
    gate: Weights | None = None,
    gate_bias: ArrayT | None = None,
    activation: str = "silu",
    mix: ArrayT | None = None,
    residual: ArrayT | None = None,
    out: ArrayT | None = None,
    batch_invariant: bool = False,
    stream: Any = None,
) -> ArrayT:
    """Multiplies each token by the experts that it names: x [..., 1 or k, columns], ids [..., k] -> [..., k, rows].

    The weights are [experts, rows, columns], and biases [experts, rows]. The id -1 gives zeros. Any other id that names
    no expert is refused in a NumPy array, and gives NaN in one on the GPU. With `mix`, of the ids' shape, a token's k
    results are multiplied by those and added up, to [..., rows]. The other options are those of `matmul`.
    """
    if ids is None:
        raise Error("matmul_experts needs an array of ids")
    ids = checked_ids(ids, -1, _checked(weights, 3).shape[0], "expert")
    operands = {
        "x": x,
        "ids": ids,
        "norm": norm,
        "bias": bias,
        "gate_bias": gate_bias,
        "mix": mix,
        "residual": residual,
    }
    result: ArrayT = _multiply(operands, out, (weights,), gate, activation, eps, batch_invariant, stream)
    return result


def embedding(ids: ArrayT, weights: Weights, *, dtype: Any = "float32", stream: Any = None) -> ArrayT:
    """The rows that the ids name, decoded: [...] -> [..., columns], in the kind of array that `ids` is.

    An id that names no row is refused in a NumPy array, and gives NaN in one on the GPU.
    """
    kind, device, name = kind_of(ids), _checked(weights, 2).device, type_name(dtype)
    with device:
        handle = kind.stream(device, stream)
        pointer, layout, _owner = kind.view(checked_ids(ids, 0, weights.rows, "row"), device)
        launcher = _look_up_launcher(device, weights.format, weights.shape, layout, name)
        result, y = kind.empty(ids, (*layout.shape, weights.columns), name, device)
        if launcher:
            launcher([weights.matrix], weights.matrix, [pointer, y], handle, kind)
        finished: ArrayT = kind.finish(result, device)
    return finished


def _multiply(
    operands: dict[str, Any],
    out: Any,
    segments: Sequence[Weights],
    gate: Weights | None,
    activation: str,
    eps: float,
    invariant: bool,
    stream: Any,
) -> Any:
    """An operand that is absent is None."""
    x, first = operands["x"], segments[0]
    device = first.device
    if not device.is_current():  # rare, and entering it would take a tenth of a call's time
        with device:
            return _multiply(operands, out, segments, gate, activation, eps, invariant, stream)
    if gate is not None or operands["gate_bias"] is not None:
        gate = _checked_gate(gate, segments, activation)
        if gate.format is not first.format:  # one kernel decodes both, so this gate needs a product of its own
            inputs = {name: operands.get(name) for name in ("x", "ids", "norm")} | {"gate_bias": None}
            operands = operands | {"gate_sums": _multiply(inputs, None, (gate,), None, "", eps, invariant, stream)}
    kind = kind_of(x)
    handle = kind.stream(device, stream)
    pointers, layouts, _owners = views(kind, device, operands if out is None else operands | {"y": _target(out, kind)})
    matrices = tuple([weights.description for weights in segments])
    overwritten = () if out is None else _overwritten(pointers, layouts)
    launcher, y = _launcher(device, matrices, activation if gate else None, eps, invariant, overwritten, *layouts)
    if out is None:
        result, pointer = kind.empty(x, y.shape, y.dtype, device)
        pointers.append(pointer)
    if launcher:
        launcher([weights.matrix for weights in segments], (gate or first).matrix, pointers, handle, kind)
    return kind.finish(result, device) if out is None else kind.written(out, pointers[-1], device)


def views(kind: Kind, device: Device, arrays: dict[str, Any]) -> tuple[list[int], list[tuple[str, Layout]], list[Any]]:
    """Of the arrays that are not None: their pointers, their names with their layouts, and what keeps them alive."""
    pointers, layouts, owners = list[int](), [], []
    for name, array in arrays.items():
        if array is not None:
            if pointers and (other := kind_of(array)) is not kind:
                name = "out" if name == "y" else name
                raise Error(f"x is a {kind.name} array, so {name} must be one too, not a {other.name} array")
            pointer, layout, owner = kind.view(array, device)
            pointers.append(pointer)
            layouts.append((name, layout))
            owners.append(owner)
    return pointers, layouts, owners


def _target(out: Any, kind: Kind) -> Any:
    if kind_of(out) is kind and not kind.is_writable(out):
        raise Error("out cannot be written to")
    return out


def _overwritten(pointers: list[int], layouts: list[tuple[str, Layout]]) -> tuple[str, ...]:
    """The operands that share memory with y, which is last. A thread reads its part of an equal residual in time."""
    *inputs, (y, (_, y_layout)) = zip(pointers, layouts, strict=True)
    y_begin, y_end = y_layout.extent(y)
    return tuple(
        name
        for pointer, (name, layout) in inputs
        if not (name == "residual" and (pointer, layout) == (y, y_layout))
        and (span := layout.extent(pointer))[0] < y_end
        and y_begin < span[1]
    )


def _checked(weights: object, dimensions: int) -> Weights:
    if not isinstance(weights, Weights):
        raise Error(f"the weights must be a qgen.Weights, not {type(weights).__name__}")
    if len(weights.shape) != dimensions:
        wanted = "[rows, columns]" if dimensions == 2 else "[experts, rows, columns]"
        raise Error(f"this function takes weights of the shape {wanted}, not {list(weights.shape)}")
    return weights


def _checked_segments(segments: Sequence[Weights]) -> Sequence[Weights]:
    if not 1 <= len(segments) <= MAX_SEGMENTS:
        raise Error(f"a product takes 1 to {MAX_SEGMENTS} matrices, not {len(segments)}")
    if len({(_checked(weights, 2).columns, weights.device) for weights in segments}) > 1:
        raise Error(f"the matrices need the same columns and device, but are {', '.join(map(str, segments))}")
    return segments


def _checked_gate(gate: object, segments: Sequence[Weights], activation: str) -> Weights:
    if not isinstance(gate, Weights):
        raise Error(f"a gated product needs `gate`, a qgen.Weights, not {type(gate).__name__}")
    if len(segments) > 1:
        raise Error("a gated product takes one matrix beside its gate, not several")
    if (gate.shape, gate.device) != (segments[0].shape, segments[0].device):
        raise Error(f"the gate and the weights need the same shape and device, but are {gate} and {segments[0]}")
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise Error(f"unknown activation {activation!r}; there are {', '.join(ACTIVATIONS)}")
    return gate


def checked_ids(ids: Any, lowest: int, count: int, what: str) -> Any:
    """Ids on the host can be checked without waiting for the GPU."""
    if not isinstance(ids, np.ndarray) or ids.dtype.kind not in "iu":
        return ids
    if (outside := ids[(ids < lowest) | (ids >= count)]).size:
        raise Error(f"the id {outside.flat[0]} names no {what}: there are {count}")
    return ids.astype(np.int32)


@lru_cache(maxsize=4096)
def _launcher(
    device: Device,
    matrices: tuple[tuple[Format, tuple[int, ...]], ...],
    activation: str | None,
    eps: float,
    invariant: bool,
    overwritten: tuple[str, ...],
    *named: tuple[str, Layout],
) -> tuple[Launcher | None, Layout]:
    """Returns the result's layout too, and no launcher if the result is empty."""
    check_eps(eps)
    problem, layouts = Signature(matrices, named, activation, bool(invariant)).checked()
    launcher = Launcher(device, device.plan(problem), layouts, overwritten, eps=eps) if problem.tokens else None
    return launcher, layouts["y"]


@lru_cache(maxsize=4096)
def _look_up_launcher(
    device: Device, format: Format, weights: tuple[int, int], ids: Layout, dtype: str
) -> Launcher | None:
    if not (count := count_ids(ids)):
        return None
    layouts = {"ids": ids, "y": Layout.contiguous((count, weights[1]), dtype)}
    return Launcher(device, device.plan_look_up(Problem(format, *weights, tokens=count)), layouts)
