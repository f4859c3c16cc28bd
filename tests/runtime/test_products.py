"""Inputs that have broken other kernels."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from support import (
    FLOAT_FORMATS,
    IN_EVERY_SHADER,
    UNLIKE,
    UNLIKE_ON_VULKAN,
    assert_close,
    assert_same_bits,
    every_format,
    is_lavapipe,
    matrix,
    turn,
    unlike_formats,
)

import qgen
from qgen.codegen import cases
from qgen.codegen.cases import gaussian_tokens
from qgen.runtime.verify.bench import synthetic_weights

pytestmark = pytest.mark.every_back_end

EACH_KERNEL = (1, 2, 4, 8, 16, 27)
ONE = np.float16(1).view(np.uint16)


@pytest.mark.parametrize(
    ("name", "fields", "value"),
    [
        ("Q4_1", {"m": ONE}, 4096),
        ("Q4_1", {"d": ONE, "code": 1}, 4096),
        ("Q4_K", {"d": ONE, "s": 1, "code": 2, "dmin": ONE, "m": 1}, 4096),
        ("Q8_0", {"d": ONE, "code": 1}, 1e5),
    ],
)
def test_sums_beyond_f16(name, fields, value, any_device):
    fmt = qgen.load_format(name)
    zeros = fmt.unpack(np.zeros((16, fmt.row_bytes(256)), np.uint8))
    packed = fmt.pack({key: np.full_like(raw, fields.get(key, 0)) for key, raw in zeros.items()})
    assert (fmt.dequantize(packed) == 1).all()
    for tokens in (1, 16, 63, 64):
        y = qgen.matmul(np.full((tokens, 256), value, np.float32), qgen.Weights(fmt, packed, any_device))
        np.testing.assert_allclose(y, 256 * value, rtol=1e-3)


def with_tiny_rows(fmt, packed):
    """Every other row gets scales that are 2^13 times smaller, where the format has room for that."""
    raws = fmt.unpack(packed)
    for name, field in fmt.fields.items():
        if field.type in ("f16", "f32"):
            raws[name].view(f"f{field.bits // 8}")[::2] *= 2**-13
        elif field.bits == 8 and "pow2" in str(fmt.scale):
            raws[name][::2] -= 13
    return fmt.pack(raws)


def check_extreme_inputs(fmt, device, token_counts):
    packed = with_tiny_rows(fmt, cases.ordinary_weights(fmt, 133, cases.ragged_columns(fmt)))
    weights, values = qgen.Weights(fmt, packed, device), fmt.dequantize(packed).astype(np.float64)
    for tokens in token_counts:
        for size in (1e-30, 1e25):
            x = gaussian_tokens(tokens, weights.columns)
            x[-1] *= size
            usual = np.outer(x.std(axis=1, dtype=np.float64), np.linalg.norm(values, axis=1))  # each result's size
            assert (np.abs(qgen.matmul(x, weights) - x @ values.T) <= 0.04 * usual).all()

        x = gaussian_tokens(tokens, weights.columns)
        before = qgen.matmul(x, weights)
        for odd in (np.nan, np.inf, 0):
            x[-1] = 0 if odd == 0 else x[-1]
            x[-1, -3] = odd
            y = qgen.matmul(x, weights)
            assert (y[-1] == 0).all() if odd == 0 else not np.isfinite(y[-1]).any()
            assert_same_bits(y[:-1], before[:-1])


@every_format
def test_tiny_huge_zero_and_broken_tokens_beside_ordinary_ones(fmt, device):
    if is_lavapipe(device) and fmt.name not in UNLIKE_ON_VULKAN:
        pytest.skip("lavapipe runs one format of each kind")
    is_brief = device.is_emulated and fmt.name not in (IN_EVERY_SHADER if is_lavapipe(device) else UNLIKE)
    check_extreme_inputs(fmt, device, (turn(fmt, (1, 2, 8)), 27) if is_brief else EACH_KERNEL)


@pytest.mark.parametrize("text", FLOAT_FORMATS.values(), ids=FLOAT_FORMATS)
def test_the_same_with_float_levels_and_a_rotation(text, device):
    fmt = qgen.parse_format(text)
    check_extreme_inputs(fmt, device, EACH_KERNEL if fmt.rotation > 1 or not device.is_emulated else (1, 27))


@pytest.mark.parametrize(
    "any_device", ["emulator/sm_75", "vulkan:0/dots", pytest.param("cuda/sm_75", marks=pytest.mark.gpu)], indirect=True
)
@unlike_formats
def test_the_same_in_the_portable_kernels(fmt, any_device):
    """Up to 8 tokens, lavapipe runs the same shaders as in the test above."""
    check_extreme_inputs(fmt, any_device, (turn(fmt, (16, 27)),) if is_lavapipe(any_device) else EACH_KERNEL)


@pytest.mark.parametrize(
    ("name", "rows", "columns"),
    [("Q4_0", 33, 256), ("Q8_0", 50, 96), ("Q4_0", 70, 576), ("Q4_0", 47, 2880), ("Q4_0", 47, 10944), ("Q4_0", 1, 32)],
)
def test_ragged_shapes(name, rows, columns, any_device):
    weights, values = matrix(name, rows, columns, any_device)
    x = gaussian_tokens(70, columns)
    for tokens in (1, 3, 9, 23, 70):
        error = np.abs(qgen.matmul(x[:tokens], weights) - x[:tokens] @ values.T)
        assert (error < 0.04 * np.linalg.norm(values, axis=1)).all()


def test_a_vocabularys_rows(any_device):
    rows = 50257 if not any_device.is_emulated else 2257
    weights, values = matrix("Q4_0", rows, 64, any_device)
    for tokens in (1, 4, 17):
        x = gaussian_tokens(tokens, 64)
        assert_close(qgen.matmul(x, weights), x @ values.T)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "rows", "columns", "counts"),
    [("Q8_0", 262144, 8448, (1, 8, 40)), ("Q4_0", 130, 512, (65536, 70001)), ("Q4_K", 300, 53248, (1, 2, 8, 100))],
    ids=["over 2^31 bytes", "many tokens", "long rows"],
)
@pytest.mark.parametrize("any_device", ["cuda", "cuda/sm_80", "vulkan:0", "vulkan:0/dots"], indirect=True)
def test_large_shapes(name, rows, columns, counts, any_device):
    fmt = qgen.load_format(name)
    packed = synthetic_weights(fmt, rows, columns)
    weights, values = qgen.Weights(fmt, packed, any_device), fmt.dequantize(packed[-100:]).astype(np.float64)
    for tokens in counts:
        x = gaussian_tokens(tokens, columns)
        y = qgen.matmul(x, weights)[:, -100:]
        assert_close(y, x @ values.T)
        assert_close(y[-1], x[-1] @ values.T)


def test_a_token_has_the_same_bits_in_every_place_of_every_small_batch(any_device):
    weights, _ = matrix("IQ4_XS", 64, 5120, any_device)
    x = gaussian_tokens(16, 5120)
    alone = np.concatenate([qgen.matmul(x[n : n + 1], weights) for n in range(16)])
    for tokens in range(2, any_device.small_batch + 1):
        for shift in range(tokens if not any_device.is_emulated else 1):
            order = np.roll(np.arange(tokens), shift)
            assert_same_bits(qgen.matmul(x[order], weights), alone[order])


@pytest.mark.parametrize("tokens", [*EACH_KERNEL, 128])
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu), "vulkan:0"], indirect=True)
def test_a_product_gives_the_same_bits_every_time(tokens, device):
    weights, _ = matrix("Q4_K", *((16, 512) if device.is_emulated else (1024, 4096)), device)
    x = gaussian_tokens(tokens, weights.columns)
    assert len({qgen.matmul(x, weights).tobytes() for _ in range(20 if device.is_emulated else 200)}) == 1


def test_threads_can_share_weights(device):
    weights, _ = matrix("Q4_K", 48, 512, device)
    inputs = [gaussian_tokens(tokens, 512, seed) for seed in range(4) for tokens in EACH_KERNEL]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(lambda x: qgen.matmul(x, weights), inputs), strict=True):
            assert_same_bits(y, qgen.matmul(x, weights))


def test_leading_dimensions_and_dtype_are_kept(device):
    weights, _ = matrix("Q4_0", 33, 256, device)
    for dtype in (np.float32, np.float16, ml_dtypes.bfloat16):
        x = gaussian_tokens(6, 256).astype(dtype)
        y = qgen.matmul(x, weights)
        assert y.dtype == dtype
        assert_same_bits(qgen.matmul(x.reshape(2, 3, 256), weights), y.reshape(2, 3, 33))
        assert_same_bits(qgen.matmul(x[0], weights), y[0])
        assert_same_bits(qgen.matmul(np.asfortranarray(x)[::-1], weights), y[::-1])
        assert qgen.matmul(x[:0], weights).shape == (0, 33)


def test_weights_can_be_copied_and_pickled(device):
    weights, values = matrix("IQ4_KS", 20, 256, device, experts=2)
    for twin in (copy.deepcopy(weights), pickle.loads(pickle.dumps(weights))):
        assert_same_bits(twin.packed(), weights.packed())
        np.testing.assert_array_equal(twin.dequantize(), values)


def test_bad_arguments_are_refused():
    weights, _ = matrix("Q4_0", 16, 64, "emulator")
    x = np.zeros((2, 64), np.float32)
    for call, cause in [
        (lambda: qgen.matmul(x[:, :32], weights), r"64 columns, but x has the shape \[2, 32\]"),
        (lambda: qgen.matmul(x.astype(np.float64), weights), "not float64"),
        (lambda: qgen.matmul(x.tolist(), weights), "not list"),
        (lambda: qgen.matmul(x, weights.packed()), "must be a qgen.Weights"),
        (lambda: qgen.matmul(x, weights, stream=1), "is for PyCUDA arrays"),
        (lambda: qgen.Weights("Q4_0", weights.packed(), "emulator"), "need a format"),
        (lambda: qgen.Weights(weights.format, weights.packed()[0], "emulator"), "at least one row"),
        (lambda: qgen.Weights(weights.format, weights.packed(), "cpu"), "unknown device 'cpu'"),
    ]:
        with pytest.raises(qgen.Error, match=cause):
            call()
