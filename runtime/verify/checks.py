"""Checks of the kernels against the NumPy reference. `qgen check` and the test suite run the same ones."""

from collections.abc import Callable, Iterable

import ml_dtypes
import numpy as np

from qgen.codegen import cases
from qgen.codegen.codec.rotation import rotated
from qgen.codegen.codec.rows import decode_rows
from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.codegen.language.expressions import Array
from qgen.runtime.device import Device
from qgen.runtime.operations import embedding, matmul, matmul_experts
from qgen.runtime.problem import Plan, Problem, round_up
from qgen.runtime.weights import Weights

INT8_NMSE, F16_NMSE = 1e-4, 1e-5
FEW_TOKENS_SLACK = 10  # the factor by which the bar rises where there are too few tokens for a steady NMSE
_ROUNDING_NMSE = {"float32": 0, "float16": 2e-7, "bfloat16": 1e-5}  # what the result's own type adds, at most
_MMQ_TOKENS = 27
_TINY = 2.0**-80  # a weight below it may have come through a subnormal scale
_SAMPLED_ROWS, _EMULATED_ROWS = 512, 128


class Mismatch(Error):
    """A kernel's result is wrong."""


def nmse(result: Array, exact: Array) -> float:
    """The normalised mean squared error: the squared errors over the squared values. NaN if the result has one."""
    error, size = np.square(result.astype(np.float64) - exact).sum(), np.square(exact).sum()
    return float(error / size if size else error)


def exact_product(x: Array, values: Array) -> Array:
    product: Array = x.astype(np.float64) @ values.astype(np.float64).T
    return product


def require_close(result: Array, exact: Array, plan: Plan, slack: float = 1) -> float:
    """Returns the NMSE. It is a `Mismatch` unless it is under `slack` times the bar for the plan's arithmetic."""
    error, bar = nmse(result, exact), slack * (INT8_NMSE if plan.int8 else F16_NMSE) + _ROUNDING_NMSE[result.dtype.name]
    if not error < bar:
        raise Mismatch(f"NMSE {error:.1e} at {plan.problem.tokens} tokens of {result.dtype.name}; the bar is {bar:.1e}")
    return error


def plan_of(weights: Weights, tokens: int) -> Plan:
    return weights.device.plan(Problem(weights.format, weights.rows, weights.columns, tokens, sum(weights.shape[:-2])))


def product_error(weights: Weights, values: Array, x: Array, batch: int, rows: Array | slice = slice(None)) -> float:
    """The NMSE against float64 on `values`, the dequantized `rows`, with x multiplied `batch` tokens at a time.

    Where a few columns or a large mean dominate the weights, the NMSE of a few tokens varies widely, so give many.
    """
    result = np.concatenate([matmul(x[first : first + batch], weights)[:, rows] for first in range(0, len(x), batch)])
    return require_close(result, exact_product(x, values), plan_of(weights, batch))


def require_equal(what: str, result: Array, expected: Array) -> None:
    """Requires the same bits in both arrays, except that one NaN is as good as another."""
    bits = f"u{result.itemsize}"
    wrong = (result.view(bits) != expected.view(bits)) & ~((result != result) & (expected != expected))
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise Mismatch(f"{what}: {wrong.sum()} values differ; at {list(at)}, {result[at]} should be {expected[at]}")


def tensor_errors(fmt: Format, packed: Array, device: Device, token_counts: Iterable[int]) -> list[float]:
    """Checks a model's tensor, and gives the NMSE at each number of tokens. The reference samples its rows."""
    packed = packed.reshape(-1, packed.shape[-1])
    if device.is_emulated:
        packed = packed[spread(len(packed), _EMULATED_ROWS)]
    weights, rows = Weights(fmt, packed, device), spread(len(packed), _SAMPLED_ROWS)
    values = fmt.dequantize(packed[rows])
    require_equal("packed again", weights.packed()[rows], fmt.pack(fmt.unpack(packed[rows])))
    require_equal("dequantized", embedding(rows, weights), values)
    inputs = {batch: cases.gaussian_tokens(round_up(16, batch), weights.columns) for batch in token_counts}
    return [product_error(weights, values, x, batch, rows) for batch, x in inputs.items()]


def spread(count: int, most: int) -> Array:
    """At most `most` evenly spaced indices below `count`, among them the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def repack(fmt: Format, device: Device) -> None:
    """Every stored bit survives the way to tiles and back."""
    packed = cases.any_bits(fmt)
    require_equal("packed again", Weights(fmt, packed, device).packed(), packed)


def dequantize(fmt: Format, device: Device) -> None:
    """The kernel gives the reference's bits, for every table entry and for any scale."""
    for packed in (cases.every_entry(fmt), cases.any_bits(fmt)):
        result, expected = Weights(fmt, packed, device).dequantize(), fmt.dequantize(packed)
        if not device.keeps_subnormals:
            is_tiny = (expected != result) & (np.abs(expected) < _TINY) & (np.abs(result) < _TINY)
            result[is_tiny] = expected[is_tiny]
        require_equal("dequantized", result, expected)


def levels(fmt: Format, device: Device) -> None:
    """Each product kernel has its own compiled copy of the decoder, and each must get every table entry right."""
    packed = cases.every_entry(fmt, is_tame=True)
    weights, stored = Weights(fmt, packed, device), decode_rows(fmt, packed)
    peaks, columns = np.abs(stored).max(axis=1), weights.columns

    def require_products(what: str, batches: Iterable[Array], tolerance: float) -> None:
        for x in batches:  # they are given as the stored weights see them
            _require_within(
                what, matmul(rotated(x, fmt.rotation), weights), exact_product(x, stored), tolerance * peaks
            )

    for tokens in sorted({1, 2, 8, device.small_batch}):
        if fmt.codebook.is_float or fmt.rotation > 1:  # f16 rounds every term, and many would drown a wrong one
            require_products(
                f"{tokens} tokens", np.split(cases.sparse_tokens(columns), 32 // tokens), 3e-4 * columns**0.5
            )
        else:
            require_products(f"{tokens} tokens", [cases.exact_tokens(tokens, columns)], 127 * 2e-5)
    batches = columns // _MMQ_TOKENS + 1 if len(packed) < 100 else 1
    require_products("one-hot tokens", np.array_split(np.eye(columns, dtype=np.float32), batches), 2e-3)


def products(fmt: Format, device: Device) -> None:
    """Gaussian tokens of each type meet the NMSE bars, on a shape that fills no tile evenly."""
    packed = cases.ordinary_weights(fmt, 133, cases.ragged_columns(fmt))
    weights, values = Weights(fmt, packed, device), fmt.dequantize(packed)
    x = cases.gaussian_tokens(2 * _MMQ_TOKENS, weights.columns) / max(1, np.abs(values).max())
    for dtype, batches in ((np.float32, (13,)), (np.float16, (2, 5)), (ml_dtypes.bfloat16, (4,))):
        for batch in (*batches, _MMQ_TOKENS):
            product_error(weights, values, x.astype(dtype), batch)


def offsets(fmt: Format, device: Device) -> None:
    """Weights whose mean is zero meet the bars too. In those, an offset cancels part of scale * level."""
    if not fmt.offset:
        return
    columns = cases.ragged_columns(fmt)
    groups = decode_rows(fmt, cases.ordinary_weights(fmt, 40, columns)).reshape(40, -1, fmt.group_size(columns))
    packed = fmt.quantize(rotated((groups - groups.mean(axis=2, keepdims=True)).reshape(40, columns) / 2, fmt.rotation))
    weights, x = Weights(fmt, packed, device), cases.gaussian_tokens(2 * _MMQ_TOKENS, columns)
    for batch in (9, _MMQ_TOKENS):
        product_error(weights, fmt.dequantize(packed), x, batch)


def batches(fmt: Format, device: Device) -> None:
    """A token's result has the same bits in any small batch."""
    weights = Weights(fmt, cases.ordinary_weights(fmt, 70, cases.ragged_columns(fmt, tiles=11)), device)
    x = cases.gaussian_tokens(device.small_batch, weights.columns)
    together = matmul(x, weights)
    for tokens in (1, 2, 3, 4, 8, 9):
        require_equal(f"the last {tokens} of {len(x)} tokens", matmul(x[-tokens:], weights), together[-tokens:])


def invariance(fmt: Format, device: Device) -> None:
    """With `batch_invariant`, a token's result has the same bits in any batch and any place."""
    packed = cases.ordinary_weights(fmt, 40, cases.ragged_columns(fmt, tiles=3))
    weights = Weights(fmt, packed, device)
    x = cases.gaussian_tokens(_MMQ_TOKENS, weights.columns)
    together = matmul(x, weights, batch_invariant=True)
    require_close(together, exact_product(x, fmt.dequantize(packed)), plan_of(weights, _MMQ_TOKENS))
    require_equal("one token alone", matmul(x[-1:], weights, batch_invariant=True), together[-1:])


def experts(fmt: Format, device: Device) -> None:
    """Each token is multiplied by the experts that it names, in each kernel."""
    packed = cases.ordinary_weights(fmt, 3 * 50, cases.ragged_columns(fmt, tiles=1)).reshape(3, 50, -1)
    weights, values = Weights(fmt, packed, device), fmt.dequantize(packed).astype(np.float64)
    for tokens in (2, 9, 45):
        x, ids = cases.gaussian_tokens(tokens, weights.columns), cases.expert_ids(tokens, 2, 3)
        exact = np.einsum("tc,tkrc->tkr", x, values[ids])
        require_close(matmul_experts(x[:, None], weights, ids), exact, plan_of(weights, ids.size), FEW_TOKENS_SLACK)


def fusion(fmt: Format, device: Device) -> None:
    """A gated product with biases agrees with its parts."""
    packed = cases.ordinary_weights(fmt, 2 * 50, cases.ragged_columns(fmt)).reshape(2, 50, -1)
    up, gate = (Weights(fmt, matrix, device) for matrix in packed)
    for tokens in (1, 5, _MMQ_TOKENS):
        x = cases.gaussian_tokens(tokens, up.columns) / np.linalg.norm(fmt.dequantize(packed[1, 0]))
        bias, gate_bias = cases.gaussian_tokens(2, 50)
        factor, logit = matmul(x, up) + bias, (matmul(x, gate) + gate_bias).astype(np.float64)
        exact = factor * logit * np.exp(-np.logaddexp(0, -logit))
        result = matmul(x, up, bias=bias, gate=gate, gate_bias=gate_bias)
        _require_within(f"{tokens} tokens, gated", result, exact, 1e-5 * np.abs(exact).max())


def look_up(fmt: Format, device: Device) -> None:
    """Rows that are looked up have the reference's bits."""
    packed, ids = cases.ordinary_weights(fmt, 45, cases.ragged_columns(fmt)), cases.expert_ids(3, 7, 45)
    require_equal("looked up", embedding(ids, Weights(fmt, packed, device)), fmt.dequantize(packed)[ids])


def _require_within(what: str, result: Array, exact: Array, tolerance: Array) -> None:
    wrong = ~(np.abs(result - exact) <= tolerance)
    if wrong.any():
        token, row = np.argwhere(wrong)[0]
        raise Mismatch(f"{what}: row {row} gives {result[token, row]:.7g}, not {exact[token, row]:.7g}")


CHECKS: dict[str, Callable[[Format, Device], None]] = {
    check.__name__: check
    for check in (repack, dequantize, look_up, levels, products, offsets, batches, invariance, experts, fusion)
}
