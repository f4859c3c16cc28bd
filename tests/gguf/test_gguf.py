import struct

import gguf
import numpy as np
import pytest
from models import write_model
from support import assert_same_bits, shared

import qgen
from qgen.codegen import cases

Q4_K = qgen.load_format("Q4_K")
PACKED = cases.ordinary_weights(Q4_K, 5, 512)
NORM = np.arange(7, dtype=np.float32)


def write(path, alignment=None, **options):
    def describe(writer):
        if alignment:
            writer.add_custom_alignment(alignment)
        writer.add_array("words", ["a", "é"])

    tensors = {"norm": NORM, "matrix": (PACKED, gguf.GGMLQuantizationType.Q4_K), "half": NORM.astype(np.float16)}
    return write_model(path, tensors, describe=describe, **options)


def patch(path, old, new):
    data = path.read_bytes()
    assert data.count(old) == 1
    path.write_bytes(data.replace(old, new))
    return path


def assert_whole(model):
    assert list(model) == ["norm", "matrix", "half"]
    assert (model["matrix"].format, model["matrix"].shape, model["norm"].format) == (Q4_K, (5, 512), None)
    assert_same_bits(model["matrix"].packed, PACKED)
    assert_same_bits(model["norm"].dequantize(), NORM)
    assert_same_bits(model["half"].dequantize(), NORM)
    assert model.metadata["words"] == ["a", "é"]


@pytest.mark.parametrize("alignment", [None, 16, 64])
@pytest.mark.parametrize("version", [2, 3])
def test_alignments_and_versions(tmp_path, alignment, version):
    path = patch(write(tmp_path / "m.gguf", alignment), b"GGUF\3", b"GGUF" + bytes([version]))
    assert_whole(qgen.read_gguf(path))


def test_tensors_are_mapped_and_not_read(tmp_path):
    packed = qgen.read_gguf(write(tmp_path / "m.gguf"))["matrix"].packed
    assert not packed.flags.owndata
    assert not packed.flags.writeable


def test_a_split_model(tmp_path):
    write(tmp_path / "m.gguf", split_max_tensors=1)
    for part in (1, 3):
        assert_whole(qgen.read_gguf(tmp_path / f"m-0000{part}-of-00003.gguf"))
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    with pytest.raises(qgen.Error, match=r"missing: .*m-00002-of-00003\.gguf"):
        qgen.read_gguf(tmp_path / "m-00001-of-00003.gguf")


def test_a_tensor_of_an_unknown_type_is_refused_only_when_used(tmp_path):
    path = patch(write(tmp_path / "m.gguf"), struct.pack("<QQI", 512, 5, 12), struct.pack("<QQI", 512, 5, 999))
    model = qgen.read_gguf(path)
    assert_same_bits(model["half"].dequantize(), NORM)
    with pytest.raises(qgen.Error, match="tensor matrix has the type id 999"):
        model["matrix"].dequantize()


def test_ik_types_with_row_headers(tmp_path):
    fmt = qgen.load_format("IQ4_KS")
    packed = cases.ordinary_weights(fmt, 6, 512).reshape(2, 3, -1)
    header = struct.pack("<4sIQQ Q1s IQQQ IQ", b"GGUF", 3, 1, 0, 1, b"w", 3, 512, 3, 2, 144, 0)
    (tmp_path / "m.gguf").write_bytes(header.ljust(96, b"\0") + packed.tobytes())
    tensor = qgen.read_gguf(tmp_path / "m.gguf")["w"]
    assert (tensor.format, tensor.shape) == (fmt, (2, 3, 512))
    assert_same_bits(tensor.packed, packed)


@pytest.mark.parametrize("row_bytes", [68, 80], ids=["smaller", "larger"])
@pytest.mark.parametrize("names", [("fork", "norm"), ("norm", "fork")], ids=["first", "last"])
def test_a_forks_type_of_another_size_is_refused(tmp_path, row_bytes, names):
    """Type 42 takes 72 bytes for 256 weights."""
    tensors = {"fork": np.zeros((32, row_bytes), np.int8), "norm": NORM}
    path = write_model(tmp_path / "m.gguf", {name: tensors[name] for name in names})
    patch(path, struct.pack("<QQI", row_bytes, 32, 24), struct.pack("<QQI", 256, 32, 42))
    with pytest.raises(qgen.Error, match=r"type id 42: tensor fork takes 2304 bytes|cut off or damaged: tensor fork"):
        qgen.read_gguf(path)


def test_empty_tensors_and_bytes_after_the_last_are_no_damage(tmp_path):
    matrix = PACKED, gguf.GGMLQuantizationType.Q4_K
    path = write_model(tmp_path / "m.gguf", {"a": matrix, "empty": NORM[:0], "b": matrix})
    path.write_bytes(path.read_bytes() + bytes(500))
    assert_same_bits(qgen.read_gguf(path)["b"].packed, PACKED)


def test_a_big_endian_file(tmp_path):
    with pytest.raises(qgen.Error, match="big-endian"):
        qgen.read_gguf(write(tmp_path / "m.gguf", endianess=gguf.GGUFEndian.BIG))


def test_a_download_that_was_cut_off_anywhere(tmp_path):
    data = write(tmp_path / "m.gguf").read_bytes()
    for length in (*range(4, 300), 1000, len(data) - 32):
        (tmp_path / "cut.gguf").write_bytes(data[:length])
        with pytest.raises(qgen.Error, match="cut off"):
            qgen.read_gguf(tmp_path / "cut.gguf")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (struct.pack("<Q", 9) + b'{"a": {}}', "safetensors"),
        (struct.pack("<4sIQQ", b"GGUF", 3, 1 << 60, 0), "1152921504606846976 tensors"),
        (struct.pack("<4sIQQQ", b"GGUF", 3, 0, 1, 1 << 60) + bytes(9), "bytes in one string"),
        (struct.pack("<4sIQQ", b"GGUF", 1, 0, 0), "version 1"),
    ],
)
def test_other_files(tmp_path, content, cause):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(qgen.Error, match=cause):
        qgen.read_gguf(tmp_path / "m.gguf")


def test_a_missing_file_or_tensor_is_named(tmp_path):
    with pytest.raises(qgen.Error, match=r"m\.gguf: No such file"):
        qgen.read_gguf(tmp_path / "m.gguf")
    model = qgen.read_gguf(write(tmp_path / "m.gguf"))
    assert "other" not in model
    with pytest.raises(qgen.Error, match="no tensor called 'other'"):
        model["other"]


def test_a_real_file_reads_as_in_the_gguf_package():
    path = shared("models/real-tensors.gguf")
    model, theirs = qgen.read_gguf(path), gguf.GGUFReader(path).tensors
    assert list(model) == [tensor.name for tensor in theirs]
    for tensor in theirs:
        assert model[tensor.name].shape == tuple(tensor.shape[::-1])
        assert model[tensor.name].packed.tobytes() == tensor.data.tobytes()
