import hashlib
from pathlib import Path

import gguf
import numpy as np
import pytest
from support import assert_same_bits, every_format, shared

import qgen
from qgen.codegen import cases
from qgen.codegen.codec.rows import join
from qgen.runtime.verify.checks import require_equal

# What each published format makes of fixed bytes, taken while the specs matched upstream's vectors.
PINS = dict(line.split() for line in (Path(__file__).parent / "pins.txt").read_text().splitlines())
published = pytest.mark.parametrize("fmt", [*map(qgen.load_format, PINS)], ids=PINS)


def fingerprint(fmt):
    row_bytes = fmt.row_bytes(1024)
    packed = np.frombuffer(hashlib.shake_128(b"qgen").digest(512 * row_bytes), np.uint8).reshape(512, row_bytes)
    values = fmt.dequantize(packed)
    return hashlib.sha256(np.where(np.isnan(values), np.float32(7), values).tobytes()).hexdigest()[:16]


@published
def test_the_meaning_of_stored_bytes_never_changes(fmt):
    assert fingerprint(fmt) == PINS[fmt.name]


@pytest.mark.parametrize("name", [name for name in PINS if name != "F8_E4M3"])  # test_fp8.py asks upstream itself
def test_upstreams_vectors(name):
    fmt = qgen.load_format(name)
    vectors = np.load(shared(f"formats/vectors/{fmt.name}.npz"))
    sizes = [vectors[key] for key in ("type_id", "block_weights", "block_bytes", "header_bytes")]
    assert [fmt.id, fmt.block, fmt.storage.size, fmt.header.size] == sizes
    if "real_matmul" in vectors:
        for kind in ("real", "random"):
            np.testing.assert_allclose(fmt.dequantize(vectors[f"{kind}_packed"]), vectors[f"{kind}_matmul"], rtol=3e-7)
    else:
        for kind in ("real", "random", "edge"):
            assert_same_bits(fmt.dequantize(vectors[f"{kind}_packed"]), vectors[f"{kind}_values"])
    assert_same_bits(fmt.pack(fmt.unpack(vectors["real_packed"])), vectors["real_packed"])


@pytest.mark.parametrize("kind", [k for k in gguf.quants._type_traits if k.name in PINS], ids=lambda kind: kind.name)
def test_the_gguf_package_decodes_the_same_weights(kind):
    fmt = qgen.load_format(kind.name)
    packed = cases.every_entry(fmt)
    assert fmt.id == kind
    np.testing.assert_array_equal(fmt.dequantize(packed), gguf.dequantize(packed, kind))


@every_format
def test_pack_inverts_unpack(fmt):
    packed = cases.any_bits(fmt)
    require_equal("packed again", fmt.pack(fmt.unpack(packed)), packed)


@every_format
def test_the_cases_reach_every_table_entry(fmt):
    book, packed = fmt.codebook, cases.every_entry(fmt)
    entries = join(
        book.code_fields + book.variant_fields, fmt.unpack(packed), fmt.columns(packed.shape[1]) // book.width
    )
    assert len(np.unique(entries)) == len(book.levels) * len(book.storable_codes)


@every_format
def test_the_cases_reach_every_stored_bit(fmt):
    for name, raw in fmt.unpack(cases.any_bits(fmt)).items():
        every_bit = (1 << fmt.fields[name].bits) - 1
        assert (np.bitwise_or.reduce(raw) == every_bit).all()
        assert not np.bitwise_and.reduce(raw).any()


def test_leading_dimensions_are_kept():
    fmt = qgen.load_format("IQ4_KS")
    packed = cases.ordinary_weights(fmt, 6, 512)
    assert_same_bits(fmt.dequantize(packed.reshape(2, 3, -1)), fmt.dequantize(packed).reshape(2, 3, 512))
    assert fmt.dequantize(packed[:0]).shape == (0, 512)


def test_bad_arrays_are_refused():
    fmt = qgen.load_format("Q4_0")
    with pytest.raises(qgen.Error, match="whole blocks of 18 bytes, not 19"):
        fmt.dequantize(np.zeros((2, 19), np.uint8))
    with pytest.raises(qgen.Error, match="uint8"):
        fmt.dequantize(np.zeros((2, 18), np.float32))
    with pytest.raises(qgen.Error, match="run from 0 to 15"):
        fmt.pack({"d": np.zeros((1, 1), int), "code": np.full((1, 32), 16)})
