"""Files that are written from Python: fresh ones, and models with an encoder of the caller's."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from models import write_model
from support import MY3, assert_same_bits

import qgen
from qgen.codegen import cases

Q8_0, MINE = qgen.load_format("Q8_0"), qgen.parse_format(MY3)
METADATA = {
    "text": ("größer", ["STRING"]),
    "flag": (True, ["BOOL"]),
    "count": (7, ["UINT32"]),
    "negative": (-7, ["INT32"]),
    "large": (1 << 40, ["INT64"]),
    "float": (0.5, ["FLOAT32"]),
    "huge": (1e300, ["FLOAT64"]),
    "short": (np.uint16(3), ["UINT16"]),
    "words": (["a", ""], ["ARRAY", "STRING"]),
    "kinds": ([1, 3], ["ARRAY", "INT32"]),
    "scores": ((0.5, -2), ["ARRAY", "FLOAT32"]),
    "bytes": (np.arange(6, dtype=np.uint8)[::2], ["ARRAY", "UINT8"]),
    "general.alignment": (256, ["UINT32"]),
}


def test_the_gguf_package_reads_a_fresh_file(tmp_path):
    packed, numbers = cases.ordinary_weights(Q8_0, 6, 64), cases.gaussian_tokens(3, 5)
    tensors = {"experts": (Q8_0, packed.reshape(2, 3, -1)), "turned": numbers.T, "ids": np.arange(3, dtype=np.int16)}
    qgen.write_gguf(tmp_path / "m.gguf", tensors, {key: value for key, (value, _) in METADATA.items()})
    reader = gguf.GGUFReader(tmp_path / "m.gguf")
    for key, (value, types) in METADATA.items():
        assert [kind.name for kind in reader.fields[key].types] == types
        assert np.array_equal(reader.fields[key].contents(), value)
    experts, turned, ids = reader.tensors
    assert_same_bits(gguf.dequantize(experts.data, experts.tensor_type), Q8_0.dequantize(packed).reshape(2, 3, 64))
    assert (turned.data.tolist(), ids.data.tolist()) == (numbers.T.tolist(), [0, 1, 2])


def test_a_file_holds_its_specs_and_can_be_copied(tmp_path):
    text = 'format T\nblock 16\ntable t = "t.txt"\nfield c u1 per 2\nscale 1\nlevel t[c]'
    formats = {"a.weight": MINE, "b.weight": qgen.parse_format(text, {"t.txt": [[0.1, -2], [3, 4]]})}
    tensors = {name: (fmt, cases.ordinary_weights(fmt, 3, 128)) for name, fmt in formats.items()}
    plain = {"a.scale": np.array(2, np.float32), "none": np.ones((0, 4)), "brain": np.ones(3, ml_dtypes.bfloat16)}
    qgen.write_gguf(tmp_path / "m.gguf", tensors | plain)
    model = qgen.read_gguf(tmp_path / "m.gguf")
    qgen.write_gguf(tmp_path / "copy.gguf", model, model.metadata)
    assert (tmp_path / "copy.gguf").read_bytes() == (tmp_path / "m.gguf").read_bytes()
    for factor, (name, (fmt, packed)) in zip((2, 1), tensors.items(), strict=True):
        assert_same_bits(model[name].dequantize(), factor * fmt.dequantize(packed))
    assert (model["none"].shape, model["brain"].dequantize().tolist()) == ((0, 4), [1, 1, 1])
    qgen.write_gguf(tmp_path / "bare.gguf", {}, model.metadata)
    assert not qgen.read_gguf(tmp_path / "bare.gguf").metadata


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        ({"a": np.zeros((2, 34), np.uint8)}, {}, r"tensor a: give packed rows as \(format, packed\)"),
        ({"a": (Q8_0, np.zeros((2, 35), np.uint8))}, {}, "tensor a: a Q8_0 row is whole blocks"),
        ({"a": [1.0]}, {}, "not list"),
        ({"a": np.ones([1] * 9)}, {}, "9 dimensions"),
        ({1: np.ones(1)}, {}, "name is a string"),
        ([np.ones(1)], {}, "each a dict"),
        *(({}, {"k": value}, "key k takes") for value in (None, {}, ["a", 1], [[1]], [[1], []], 1 << 64, b"a")),
        ({}, {"general.alignment": 24}, "power of two"),
    ],
)
def test_bad_input_writes_nothing(tensors, metadata, cause, tmp_path):
    with pytest.raises(qgen.Error, match=cause):
        qgen.write_gguf(tmp_path / "m.gguf", tensors, metadata)
    assert not any(tmp_path.iterdir())


@pytest.fixture
def source(tmp_path):
    shapes = {"output": (32, 128), "blk.0.ffn_up_exps": (2, 32, 256), "blk.0.attn_q": (32, 128), "blk.0.odd": (32, 96)}
    tensors = {f"{name}.weight": np.random.default_rng(0).normal(0, 1, shape) for name, shape in shapes.items()}
    tensors = {name: values.astype(np.float16) for name, values in tensors.items()}
    return write_model(tmp_path / "in.gguf", tensors | {"blk.0.attn_norm.weight": np.ones(128, np.float32)})


def test_no_file_is_lost(source):
    before, other = source.read_bytes(), source.with_name("other.gguf")
    other.write_text("mine")
    writers = [
        lambda path, **options: qgen.write_gguf(path, qgen.read_gguf(source), **options),
        lambda path, **options: qgen.encode_gguf(source, path, Q8_0, lambda _, w: Q8_0.quantize(w), **options),
    ]
    for write in writers:
        with pytest.raises(qgen.Error, match="overwrite=True overwrites it"):
            write(other)
        with pytest.raises(qgen.Error, match="is an input"):
            write(source, overwrite=True)
    assert (source.read_bytes(), other.read_text()) == (before, "mine")
    for write, kind in zip(writers, ("F16", "Q8_0"), strict=True):
        write(other, overwrite=True)
        assert qgen.read_gguf(other)["blk.0.attn_q.weight"].type_name == kind


@pytest.mark.parametrize("pure", [False, True])
def test_an_encoder_takes_the_place_of_the_quantizer(source, pure, run):
    calls = {}

    def negating(name, weights):
        weights *= -1  # they are its own
        return calls.setdefault(name, MINE.quantize(weights))

    errors = qgen.encode_gguf(source, "own.gguf", MINE, negating, pure=pure)
    run("quantize", source, "usual.gguf", "--format", "my.quant", *["--pure"] * pure)
    own, usual = qgen.read_gguf("own.gguf"), qgen.read_gguf("usual.gguf")
    assert [*errors] == [*calls] == ["output.weight"] * pure + ["blk.0.ffn_up_exps.weight", "blk.0.attn_q.weight"]
    assert (own.metadata, [*own]) == (usual.metadata, [*usual])
    for name, tensor in own.items():
        assert tensor.format is usual[name].format
        assert_same_bits(tensor.packed, calls.get(name, usual[name].packed))
    assert all(1.9 < error < 2.1 for error in errors.values())


@pytest.mark.parametrize(
    ("fmt", "encoder", "cause"),
    [
        (Q8_0, lambda _, w: None, "result for output.weight: .* not NoneType"),
        (Q8_0, lambda _, w: Q8_0.quantize(w.T), r"shape \(128, 32\), not \(32, 128\)"),
        (Q8_0, lambda _, w: Q8_0.quantize(w) | 255, "holds a NaN"),
        (qgen.parse_format(MY3.replace("128", "512")), print, "multiple of 512 columns"),
        ("Q8_0", print, "from load_format"),
    ],
)
def test_a_bad_encoder_leaves_no_file(source, fmt, encoder, cause):
    with pytest.raises(qgen.Error, match=cause):
        qgen.encode_gguf(source, source.with_name("out.gguf"), fmt, encoder)
    assert [*source.parent.iterdir()] == [source]
