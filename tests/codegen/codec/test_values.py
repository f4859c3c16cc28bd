"""`parse_format`, and fields as the numbers that they stand for."""

import ml_dtypes
import numpy as np
import pytest
from support import MY3, assert_close, assert_same_bits, every_format, format_from

import qgen
from qgen.codegen import cases

WITH_TABLE = 'format T\nblock 16\ntable t = "t.txt"\nfield c u1 per {}\nscale 1\nlevel t[c]'


def one_field(kind):
    return qgen.parse_format(f"format F\nblock 16\nfield v {kind}\nfield c u1 per 1\nscale v\nlevel c")


def stored(kind, numbers):
    fmt = one_field(kind)
    return fmt.dequantize(fmt.pack_values({"v": numbers, "c": np.ones(16 * len(numbers), bool)}))[::16].tolist()


def test_a_text_gives_the_format_of_its_file(tmp_path):
    assert (
        qgen.parse_format(MY3) is format_from(MY3, tmp_path) is qgen.parse_format("\ufeff" + MY3.replace("\n", "\r\n"))
    )
    with pytest.raises(qgen.Error, match=r"<text>:9:8: unknown name e"):
        qgen.parse_format(MY3.replace("scale  d", "scale  e"))
    with pytest.raises(qgen.Error, match="load_format takes a path"):
        qgen.parse_format(tmp_path / "my.quant")
    with pytest.raises(qgen.Error, match="parse_format takes the text"):
        qgen.load_format(MY3)


@pytest.mark.parametrize("table", [[-3, 7], [[1 / 3, -1e-9], [2.0, 3e20]], np.ones((2, 8), ml_dtypes.bfloat16)])
def test_tables_come_as_arrays(table):
    width = np.size(table) // 2
    fmt = qgen.parse_format(WITH_TABLE.format(width), {"t.txt": table})
    assert_same_bits(
        fmt.dequantize(fmt.pack_values({"c": np.arange(16 // width) % 2})), np.resize(np.float32(table), 16)
    )
    assert fmt.codebook.is_float == (width > 1)


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        (None, "give it tables={'t.txt': array}"),
        ({"t.txt": ["a", "b"]}, "real numbers"),
        ({"t.txt": np.ones((2, 1, 1))}, r"\[entries, width\]"),
        ({"t.txt": [1, np.nan]}, "line 2"),
        ({"t.txt": []}, "no entries"),
    ],
)
def test_a_text_reads_no_file_and_no_bad_table(tables, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.txt").write_text("1\n2\n")
    with pytest.raises(qgen.Error, match=cause):
        qgen.parse_format(WITH_TABLE.format(1), tables)


@every_format
def test_packing_the_values_gives_the_same_weights(fmt):
    packed = cases.ordinary_weights(fmt, 6, 512).reshape(2, 3, -1)
    assert_same_bits(fmt.dequantize(fmt.pack_values(fmt.unpack_values(packed))), fmt.dequantize(packed))


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        ("i4", [-8, -1.0, 7], [-8, -1, 7]),
        ("i16", np.int16([-32768, 32767]), [-32768, 32767]),
        ("u16", np.uint64([0, 65535]), [0, 65535]),
        ("trit", np.float16([0, 1, 2]), [0, 1, 2]),
        ("f16", [2049, 2051, -65519, 1e-9], [2048, 2052, -65504, 0]),
        ("bf16", [257, 259, -1.0], [256, 260, -1]),
        ("e4m3", [17, 19, -460, 0.002], [16, 20, -448, 2**-9]),
        ("e5m2", [9, 11, -57344], [8, 12, -57344]),
        ("ue4m3", [-0.0, 19, 448], [0, 20, 448]),
        ("f32", [2**24 + 1, -0.5], [2**24, -0.5]),
    ],
)
def test_a_field_takes_its_nearest_value(kind, given, expected):
    assert stored(kind, given) == expected


@pytest.mark.parametrize(
    ("kind", "number", "cause"),
    [
        ("i4", 8, "whole numbers from -8 to 7"),
        ("u4", -1, "whole numbers from 0 to 15"),
        ("u4", 1.5, "is 1.5"),
        ("u4", np.nan, "is nan"),
        ("trit", 3, "from 0 to 2"),
        ("f16", 65520, "finite numbers from -65504 to 65504"),
        ("f32", np.nan, "is nan"),
        ("e4m3", 470, "from -448 to 448"),
        ("ue4m3", -1, "from 0 to 448"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_place(kind, number, cause):
    with pytest.raises(qgen.Error, match=rf"v\[1\] .*{cause}"):
        stored(kind, [1, number])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ([1], "give a dict"),
        ({"v": [1]}, "has the fields v, c, not v"),
        ({"v": 1, "c": [1] * 16}, "not a single one"),
        ({"v": [1j], "c": [1] * 16}, "real numbers"),
        ({"v": [1, 1], "c": [1] * 16}, r"shape \(1,\), not \(2,\)"),
    ],
)
def test_other_fields_are_refused(fields, cause):
    with pytest.raises(qgen.Error, match=cause):
        one_field("f16").pack_values(fields)


def test_the_fields_describe_rotated_weights():
    fmt = qgen.parse_format("format R\nblock 64\nfield v f16 per 1\nscale 1\nlevel v\nrotate hadamard 64")
    w = cases.gaussian_tokens(3, 128)
    assert_close(fmt.dequantize(fmt.pack_values({"v": fmt.rotate(w)})), w, 1e-6)
    with pytest.raises(qgen.Error, match="multiple of 64 columns"):
        fmt.rotate(w[:, :96])
