import numpy as np
import pytest
from support import MY3, format_from

import qgen
from qgen.codegen import cases

PLACED = """\
format P
block 32
field d f16
field code u4 per 1
scale d
level code - 8
layout 18 bytes
  d at 0
  code[i] at 2 + i%16 bit 4*(i//16)
"""

MISTAKES = [
    (PLACED, "at 2 + i%16", "at 1 + i%16", "9:14", "code[0] overlaps d"),
    (PLACED, "bit 4*(i//16)", "bit 3*(i//16)", "9:14", "overlaps code[0]"),
    (PLACED, "18 bytes", "17 bytes", "9:14", "outside the block's 17 bytes"),
    (PLACED, "  d at 0\n", "", "3:7", "no place for d"),
    (PLACED, "code - 8", "20 * code", "6:7", "from 0 to 300, outside int8"),
    (PLACED, "code - 8", "code / 2 >> 1", "6:7", "`>>` takes integers"),
    (PLACED, "code - 8", "1 << code - 1", "6:12", "runs from -1 to 14; `& 63`"),
    (PLACED, "code - 8", "(code + 1) / 0", "6:8", "every level is infinite"),
    (PLACED, "scale d", "scale d\nrotate hadamard 16", "6:17", "32, 64, 128 or 256"),
    (PLACED, "scale d", "scale d\nrotate hadamard 128", "6:17", "write `block 128`"),
    (PLACED, "scale d", "scale d\nrotate fourier 32", "6:8", "write `rotate hadamard 32`"),
    (PLACED, "at 2 + i%16", "at 2 + i/16", "9:14", "`//` divides integers"),
    (PLACED, "scale d", "scale d\nrotate 128", "6:11", "is written `rotate hadamard 128`"),
    (PLACED, "scale d", "scale d\nrotate hadamard(64)", "6:16", "is written `rotate hadamard 64`"),
    (PLACED, "scale d", "scale d\nrotate hadamard", "6:16", "is written `rotate hadamard N`"),
    (PLACED, "block 32", "block 992\nrotate hadamard 64", "3:17", "write `rotate hadamard 32`"),
    (PLACED, "block 32", "Block 32", "2:1", "unknown statement Block; did you mean `block N`?"),
    (PLACED, "scale d", "zero_point 8", "5:1", "there are format, id, block"),
    (PLACED, "field d f16", "field d = f16", "3:9", "write `field NAME TYPE`"),
    (PLACED, "field d f16", "field d i1", "3:9", "write u1"),
    (PLACED, "code - 8", "codes - 8", "6:7", "did you mean code?"),
    (PLACED, "code - 8", "code[0]", "6:7", "without an index"),
    (PLACED, "code - 8", "t[code]", "6:7", "declare it on an earlier line"),
    (PLACED, "code - 8", "2.0 ** code", "6:7", "write a product, or pow2(n)"),
    (PLACED, "d at 0", "d at 0\n  d at 1", "9:8", "move one of them"),
    (MY3, "-40, -23", "-40, 1/0", "4:8", "entry 2 is inf"),
    (PLACED, "code - 8", "8 // code", "6:12", "division by zero"),
    (PLACED, "scale d", "scale e", "5:7", "unknown name e; here you can use d, code"),
    (PLACED, "scale d", "scale d * code", "5:11", "code is per 1; write `per 16`"),
    (PLACED, "scale d", "scale d *", "5:10", "found the end of the line"),
    (PLACED, "scale d", "scale exp(d)", "5:7", "unknown function exp"),
    (PLACED, "scale d\n", "", "1:1", "no `scale` line"),
    (PLACED, "block 32", "block 24", "2:7", "write `block 48`"),
    (PLACED, "u4 per 1", "u4 per 3", "4:19", "use 1, 2, 4, 8, 16, 32 or row"),
    (PLACED, "u4 per 1", "u40 per 1", "4:12", "u1 to u16"),
    (PLACED, "format P", "format P\nformat Q", "2:1", "the first is on line 1"),
    (MY3, "code  u3", "code  u4", "10:8", "reaches 15, but table steps has 8 entries"),
    (MY3, " + 4*shift", "", "7:8", "shift is never used"),
    (MY3, "[-63, -40, -23, -10, 1, 13, 28, 47]", '"absent.txt"', "4:16", "No such file"),
    (MY3, "field  s ", "field  d ", "6:8", "declared twice"),
    (MY3, "4*shift\n", "4*shift\nsigns parity shift\n", "11:14", "one bit fewer"),
]


@pytest.mark.parametrize(("spec", "old", "new", "where", "cause"), MISTAKES, ids=[row[-1] for row in MISTAKES])
def test_a_mistake_gets_its_file_line_column_and_cause(tmp_path, spec, old, new, where, cause):
    assert old in spec
    with pytest.raises(qgen.Error) as raised:
        format_from(spec.replace(old, new), tmp_path)
    assert str(raised.value).startswith(f"{tmp_path / 'my.quant'}:{where}: ")
    assert cause in str(raised.value)
    assert "; " in str(raised.value)  # what would work follows it


SAVED_AS = {
    "CRLF": MY3.replace("\n", "\r\n"),
    "byte-order mark": "\ufeff" + MY3,
    "tabs": MY3.replace("  ", "\t"),
    "no last newline": MY3.rstrip(),
    "comments and gaps": MY3.replace("\nfield", "  # größer */\n\n  \nfield"),
}


@pytest.mark.parametrize("text", SAVED_AS.values(), ids=SAVED_AS)
def test_a_spec_is_the_same_however_it_was_saved(tmp_path, text):
    plain, other = format_from(MY3, tmp_path), format_from(text, tmp_path, "other.quant")
    packed = cases.ordinary_weights(plain, 3, 256)
    np.testing.assert_array_equal(other.dequantize(packed), plain.dequantize(packed))


def test_fields_without_a_layout_are_stored_in_order(tmp_path):
    fmt = format_from(MY3, tmp_path)
    scales, shifts, codes = 17 | 15 << 5 | 16 << 10 | 18 << 15, 0b0001, 7 | 1 << 3 * 32
    block = (scales | shifts << 20 | codes << 24).to_bytes(51, "little")
    values = fmt.dequantize(np.frombuffer(np.float16(0.5).tobytes() + block, np.uint8))
    assert values[[0, 1, 32, 33, 64, 96]].tolist() == [25.5, -29.5, 20, 31.5, 0, -63]


def test_a_table_file_is_found_beside_its_spec(tmp_path):
    (tmp_path / "pairs.txt").write_text("\ufeff# pairs\r\n1, -2\r\n3 4\r\n")
    fmt = format_from('format T\nblock 16\ntable t = "pairs.txt"\nfield c u1 per 2\nscale 0.5\nlevel t[c]', tmp_path)
    assert fmt.dequantize(np.array([0b10], np.uint8))[:4].tolist() == [0.5, -1, 1.5, 2]


def test_built_in_names_take_any_case_and_a_typo_gets_a_hint():
    assert qgen.load_format("q4_k") is qgen.load_format("Q4_K")
    with pytest.raises(qgen.Error, match="did you mean IQ2_XXS"):
        qgen.load_format("IQ2XXS")


def test_built_in_formats_are_named_after_their_files_and_described():
    formats = [qgen.load_format(name) for name in qgen.format_names()]
    assert [fmt.name for fmt in formats] == qgen.format_names()
    assert all(fmt.description for fmt in formats)
    ids = [fmt.id for fmt in formats if fmt.id is not None]
    assert len(set(ids)) == len(ids) >= 42
