"""What floats, bit operators and rotations mean, against sources of their own."""

import ml_dtypes
import numpy as np
import pytest
from support import format_from

import qgen
from qgen.codegen import cases

FLOATS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "bf16": ml_dtypes.bfloat16, "f16": np.float16}


@pytest.mark.parametrize(("kind", "dtype"), FLOATS.items())
def test_every_float_has_the_value_that_ml_dtypes_gives_it(tmp_path, kind, dtype):
    fmt = format_from(f"format F\nblock 16\nfield code {kind} per 1\nscale 1\nlevel code", tmp_path)
    raw = np.arange(fmt.fields["code"].choices, dtype=f"u{np.dtype(dtype).itemsize}")
    values, expected = fmt.dequantize(raw.view(np.uint8)), raw.view(dtype).astype(np.float32)
    np.testing.assert_array_equal(values, expected)
    np.testing.assert_array_equal(np.signbit(values[values == 0]), [False, True])


@pytest.mark.parametrize(
    "level",
    ["a ^ b >> 2", "a | b ^ 5 & a", "a << 1 + b % 3 >> 1", "-a >> b | 1", "(a | b) & 9 ^ 3", "a << 63 >> 63 & b"],
)
def test_bit_operators_are_pythons(tmp_path, level):
    fmt = format_from(f"format B\nblock 16\nfield a u4 per 1\nfield b u4 per 1\nscale 1\nlevel {level}", tmp_path)
    a, b = np.divmod(np.arange(256), 16)
    np.testing.assert_array_equal(fmt.dequantize(fmt.pack({"a": a, "b": b})), eval(level))
    np.testing.assert_array_equal(eval(str(fmt.level)), eval(level))


@pytest.mark.parametrize("table", ["[-1, 0.1, 1/3, 2e-3]", '"t.txt"', None], ids=["list", "file", "formula"])
def test_a_table_holds_floats(tmp_path, table):
    (tmp_path / "t.txt").write_text("-1\n.1\n0.33333334\n2E-3\n")
    line = f"table t = {table}" if table else "table u = [-3, 0.3, 1, 0.006]\ntable t[u < 4, j < 1] = u[u] / 3"
    fmt = format_from(f"format T\nblock 16\n{line}\nfield c u2 per 1\nfield s u2\nscale t[s]\nlevel t[c]", tmp_path)
    values = fmt.dequantize(fmt.pack({"c": np.arange(16) % 4, "s": np.array([0])}))
    np.testing.assert_allclose(values[:4], [1, -0.1, -1 / 3, -0.002], rtol=1e-7)


def test_the_index_of_a_table_of_scales_is_checked(tmp_path):
    with pytest.raises(qgen.Error, match="reaches 3, but table t has 2"):
        format_from(
            "format T\nblock 16\ntable t = [1.5, 2]\nfield c u2 per 1\nfield s u2\nscale t[s]\nlevel c", tmp_path
        )


@pytest.mark.parametrize("size", [32, 64, 128, 256])
def test_stored_weights_are_the_plain_ones_times_a_hadamard_matrix(tmp_path, size):
    text = "format R\nblock 256\nfield d f16 per 32\nfield c i4 per 1\nscale d\nlevel c\n"
    stored, fmt = format_from(text, tmp_path), format_from(f"{text}rotate hadamard {size}", tmp_path, "r.quant")
    matrix = (-1.0) ** np.bitwise_count(np.arange(size) & np.arange(size)[:, None]) / size**0.5
    packed = cases.ordinary_weights(fmt, 5, 512)
    rotated = fmt.dequantize(packed).reshape(-1, size) @ matrix
    np.testing.assert_allclose(rotated.reshape(5, 512), stored.dequantize(packed), atol=1e-6)
    assert not fmt.means_the_same(stored)
    assert fmt.dequantize(packed[:0]).shape == (0, 512)


@pytest.mark.parametrize("place", ["rotate at 0", "rotate[i] at 0", "rotate 16 bits at 0"])
def test_a_field_may_be_called_rotate(tmp_path, place):
    fields = "field rotate f16\nfield bf16 u4 per 1\nscale rotate\nlevel bf16"
    fmt = format_from(f"format R\nblock 16\n{fields}\nlayout 10 bytes\n{place}\nbf16[i] at 2 bit 4*i", tmp_path)
    assert fmt.dequantize(np.array([0, 0x40, *[0x13] * 8], np.uint8))[:2].tolist() == [6, 2]
