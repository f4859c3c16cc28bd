import re
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import pytest
from models import english, llama_cpp, real_model, write_model
from support import MY3, ROOT, assert_same_bits, shared

import qgen
from qgen.codegen.cases import gaussian_tokens
from qgen.codegen.format import format_from_source
from qgen.codegen.language.spec import Source
from qgen.convert import slabs
from qgen.convert.programs import file_type
from qgen.gguf.formats import type_ids
from qgen.gguf.imatrix import read_imatrix, write_imatrix

SHAPES = {
    "token_embd.weight": (40, 256),
    "blk.0.attn_norm.weight": (256,),
    "blk.0.attn_output.weight": (64, 256),
    "blk.0.ffn_down.weight": (32, 96),
    "blk.0.ffn_gate_inp.weight": (32, 256),
    "blk.0.ffn_up_exps.weight": (3, 33, 256),
    "blk.0.odd.weight": (32, 50),
    "output.weight": (40, 256),
}
TENSORS = {
    name: (0.02 * gaussian_tokens(int(np.prod(shape[:-1])), shape[-1], seed)).reshape(shape).astype(np.float16)
    for seed, (name, shape) in enumerate(SHAPES.items())
}
EXPERTS = "blk.0.ffn_up_exps.weight"
IMPORTANCE = np.random.default_rng(0).lognormal(0, 2, (3, 256)).astype(np.float32)


def describe(writer):
    writer.add_custom_alignment(64)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_int8("small", -3)
    writer.add_float64("exact", 0.1)
    writer.add_array("words", [b"\xff\xfe", "é".encode()])


@pytest.fixture(autouse=True)
def model(tmp_path):
    return write_model(tmp_path / "in.gguf", TENSORS, describe=describe)


def types(path="out.gguf"):
    return [tensor.type_name for tensor in qgen.read_gguf(path).values()]


def test_a_mix_with_all_metadata_kept(run):
    printed = run(
        "quantize", "in.gguf", "out.gguf", "--format", "q4_k", "--tensor", "output=Q6_K", "--tensor", "token_*=F32"
    )
    assert types() == ["F32", "F16", "Q4_K", "Q4_1", "F16", "Q4_K", "F16", "Q6_K"]
    assert "96 columns are no multiple of Q4_K's 256" in printed
    assert re.search(r"attn_output.weight Q4_K 64 x 256 9.2 kB 0.0[67]", printed)
    before, after = gguf.GGUFReader("in.gguf"), gguf.GGUFReader("out.gguf")
    for key in ("general.architecture", "general.alignment", "small", "exact", "words"):
        assert [part.tobytes() for part in after.fields[key].parts] == [
            part.tobytes() for part in before.fields[key].parts
        ]
    assert after.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_K_S
    for tensor in after.tensors:
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert np.std(values - TENSORS[tensor.name]) <= (0.002 if tensor.tensor_type > 1 else 0)


@pytest.mark.parametrize("kind", ["gguf", "legacy"])
def test_each_expert_gets_its_importance_across_slabs(run, kind, monkeypatch):
    monkeypatch.setattr(slabs, "CPU_WEIGHTS", 20 * 256)
    monkeypatch.setattr(slabs, "CORES", 2)
    monkeypatch.setattr(slabs, "_FEW_WEIGHTS", 48_000 if kind == "gguf" else 1 << 20)  # the workers take over midway
    if kind == "gguf":
        write_imatrix(Path("i.dat"), {EXPERTS: (4 * IMPORTANCE, np.full(3, 4))}, "text", 1, 4)
    else:
        start = struct.pack(f"<ii{len(EXPERTS)}sii", 1, len(EXPERTS), EXPERTS.encode(), 4, IMPORTANCE.size)
        Path("i.dat").write_bytes(start + (4 * IMPORTANCE).tobytes() + struct.pack("<ii4s", 1, 4, b"text"))
    assert "no importance" in run("quantize", "in.gguf", "out.gguf", "--format", "Q4_0", "--imatrix", "i.dat")
    expected = qgen.load_format("Q4_0").quantize(TENSORS[EXPERTS], IMPORTANCE[:, None])
    assert_same_bits(qgen.read_gguf("out.gguf")[EXPERTS].packed, expected)


@pytest.mark.parametrize("name", ["Q4_K_M", "my.quant", "BF16"])
def test_a_dry_run_gives_the_plan_and_the_exact_size_and_writes_nothing(run, tmp_path, name):
    command = "quantize", "in.gguf", "out.gguf", "--format", name
    Path("out.gguf").write_text("an earlier result")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    printed = run(*command, "--dry-run")
    assert run(*command, "--dry-run", "--force") == printed
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    run(*command, "--force")
    assert f"({Path('out.gguf').stat().st_size} bytes)" in printed
    assert f"{EXPERTS} {qgen.read_gguf('out.gguf')[EXPERTS].type_name} 3 x 33 x 256" in printed


@pytest.mark.parametrize("command", ["quantize in.gguf out.gguf --force --format Q8_0", "compare in.gguf Q8_0"])
def test_threads_limit_the_workers_and_change_no_result(run, monkeypatch, command):
    pools = []
    monkeypatch.setattr(slabs, "CORES", 4)
    monkeypatch.setattr(slabs, "_FEW_WEIGHTS", 0)
    monkeypatch.setattr(slabs, "ProcessPoolExecutor", lambda count, *_: pools.append(count) or ThreadPoolExecutor(1))
    limits = [], ["--threads", 1], ["--threads", 3], ["--threads", 99]
    assert len({run(*command.split(), *limit) for limit in limits}) == 1
    assert pools == [4, 3, 4]


def test_llama_cpps_own_imatrix_is_read():
    path = shared("models/gpt2-imatrix.gguf")
    theirs = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    name = "blk.3.ffn_down.weight"
    np.testing.assert_allclose(
        read_imatrix(path)[name].ravel(), (theirs[f"{name}.in_sum2"] / theirs[f"{name}.counts"]).ravel()
    )


def test_a_users_format_travels_inside_the_file(run, tmp_path):
    Path("steps.txt").write_text("-63\n-40\n-23\n-10\n1\n13\n28\n47\n")
    Path("my.quant").write_text(re.sub(r"\[-63.*\]", '"steps.txt"', MY3) + "id 12\n")
    expected = (fmt := qgen.load_format("my.quant")).dequantize(fmt.quantize(TENSORS[EXPERTS]))
    run("quantize", "in.gguf", "out.gguf", "--format", "my.quant")
    run("quantize", "out.gguf", "again.gguf", "--format", "keep", "--tensor", "output=Q8_0", "--force")
    for name in ("my.quant", "steps.txt"):
        Path(name).unlink()
    program = f"import qgen, sys; sys.stdout.buffer.write(qgen.read_gguf('again.gguf')['{EXPERTS}'].dequantize())"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).stdout == expected.tobytes()
    assert qgen.read_gguf("out.gguf")[EXPERTS].type_id == 1000  # 12 is Q4_K's, and llama.cpp would misread it


def test_a_users_id_is_kept_only_from_1000():
    for wish, written in [(36, 1000), (43, 1000), (134, 1000), (202, 1000), (1000, 1000), (1234, 1234), (2**32, 1000)]:
        fmt = format_from_source(Source(f"{MY3}id {wish}", ()), "my.quant")
        assert type_ids([fmt]) == {fmt: written}


def test_a_spec_that_means_a_built_in_format_is_written_as_that(run):
    Path("copy.quant").write_text((ROOT / "formats/Q4_0.quant").read_text() + "# One more comment.\n")
    assert "run in: qgen, llama.cpp" in run("quantize", "in.gguf", "out.gguf", "--format", "copy.quant")
    written = qgen.read_gguf("out.gguf")
    assert (written[EXPERTS].type_id, written.metadata["general.file_type"]) == (2, 2)
    assert not any(key.startswith("qgen.") for key in written.metadata)


@pytest.mark.parametrize(
    ("name", "file_type", "programs"),
    [
        ("MXFP4", 38, "qgen, llama.cpp, ik_llama.cpp."),
        ("Q2_0", 41, "qgen, llama.cpp; ik_llama.cpp lacks Q2_0."),
        ("Q6_0", 135, "qgen, ik_llama.cpp; llama.cpp lacks Q6_0."),
        ("fake.quant", None, "qgen; llama.cpp lacks Q4_0; ik_llama.cpp lacks Q4_0."),
    ],
)
def test_the_file_type_and_the_programs_that_run_the_file(run, name, file_type, programs):
    Path("fake.quant").write_text(MY3.replace("MY3", "Q4_0"))
    write_imatrix(Path("i.dat"), {EXPERTS: (IMPORTANCE, np.ones(3))}, "text", 1, 1)
    options = "--format", name, "--tensor", "ffn_down=keep", "--imatrix", "i.dat"
    assert run("quantize", "in.gguf", "out.gguf", *options).endswith(programs)
    assert qgen.read_gguf("out.gguf").metadata.get("general.file_type") == file_type


def test_every_built_in_format_has_a_file_type_of_its_own():
    assert len({file_type(qgen.load_format(name)) for name in qgen.format_names()} - {None}) == len(qgen.format_names())


@pytest.mark.parametrize("type_id", [43, 1000])
def test_a_file_with_a_format_in_version_1_opens(tmp_path, type_id):
    def describe(writer):
        writer.add_uint32("qgen.version", 1)
        writer.add_string(
            f"qgen.format.{type_id}.spec", 'format T\nblock 16\ntable t = "t"\nfield c u1 per 1\nscale 2\nlevel t[c]'
        )
        writer.add_array(f"qgen.format.{type_id}.tables", ["t", "-1\n3\n"])

    data = write_model(tmp_path / "m.gguf", {"w": np.full(16, 1, np.int8)}, describe=describe).read_bytes()
    (tmp_path / "m.gguf").write_bytes(data.replace(struct.pack("<QI", 16, 24), struct.pack("<QI", 16, type_id)))
    assert qgen.read_gguf(tmp_path / "m.gguf")["w"].dequantize().tolist() == 2 * [6, -2, -2, -2, -2, -2, -2, -2]


def test_a_split_model_becomes_one_file(run, tmp_path):
    write_model(tmp_path / "s.gguf", TENSORS, split_max_tensors=5)
    run("quantize", "s-00001-of-00002.gguf", "out.gguf", "--format", "Q8_0")
    assert list(qgen.read_gguf("out.gguf")) == list(TENSORS)
    assert "is an input" in run(
        "quantize", "s-00001-of-00002.gguf", "s-00002-of-00002.gguf", "--format", "Q8_0", status=1
    )


def test_refusals_leave_every_file_as_it_was(run, tmp_path):
    write_model(tmp_path / "nan.gguf", TENSORS | {"output.weight": np.full((40, 256), np.nan, np.float32)})
    write_model(tmp_path / "big.gguf", {"blk.0.big.weight": np.full((40, 256), 1e6, np.float32)})
    write_imatrix(Path("other.dat"), {EXPERTS: (IMPORTANCE[:2], np.ones(2))}, "text", 1, 1)
    Path("link.gguf").symlink_to("in.gguf")
    Path("out.gguf").write_text("an earlier result")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for words, cause in [
        ("in.gguf in.gguf", "is an input"),
        ("in.gguf link.gguf", "is an input"),
        ("in.gguf absent/out.gguf", "folder does not exist"),
        ("nan.gguf out.gguf", "tensor output.weight: the weights hold a NaN"),
        ("big.gguf out.gguf", "tensor blk.0.big.weight: a weight of 1e+06 is too large for Q4_0"),
        ("big.gguf out.gguf --tensor big=F16", "beyond float16"),
        ("in.gguf out.gguf --tensor ffn_dwon=Q8_0", "'ffn_dwon' matches no weight matrix"),
        ("in.gguf out.gguf --imatrix my.quant", "not an importance matrix"),
        ("in.gguf out.gguf --imatrix other.dat", "another model's"),
    ]:
        assert cause in run("quantize", *words.split(), "--format", "Q4_0", "--force", status=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_compare_sets_a_format_among_its_neighbours(run):
    printed = run("compare", "in.gguf", "my.quant", "--nearby", "1", "--plot", "p.svg")
    rows = re.findall(r"(\w+) (\d\.\d{3}) (0\.\d{4})", printed)
    assert [name for name, _, _ in rows if name not in ("MY3", "IQ3_KS")] in (["IQ3_K"], ["IQ3_KT"])
    assert re.search(r"\* MY3 3.250 0.1[45]", printed)
    assert "MY3" in Path("p.svg").read_text()
    assert "needs --text" in run("compare", "in.gguf", "Q4_0", "--save-imatrix", "i.gguf", status=1)


def test_a_formats_row_does_not_depend_on_the_others(run):
    alone, together = (run("compare", "in.gguf", "Q4_0", *more, "--nearby", "0") for more in ([], ["Q4_K"]))
    assert re.search(r"Q4_0 4.500 \S+", alone)[0] in together
    assert "Q4_K fits the columns of 2 of the 4 matrices" in together


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_a_text_that_is_not_utf_8_is_refused(run, encoding):
    Path("text.txt").write_text(english(300) + "é" * (encoding == "cp1252"), encoding)
    printed = run("compare", "in.gguf", "Q4_0", "--text", "text.txt", "--save-imatrix", "i.gguf", status=1)
    assert "text.txt: it is not UTF-8 text; if it is in UTF-16" in printed
    assert not Path("i.gguf").exists()


@pytest.mark.gpu
def test_on_the_gpu(run):
    pytest.importorskip("cupy")
    write_imatrix(Path("i.dat"), {EXPERTS: (IMPORTANCE, np.ones(3))}, "text", 1, 1)
    options = ("--format", "Q4_K", "--imatrix", "i.dat", "--force", "--device")
    errors = [
        re.search(r"error of (\S+);", run("quantize", "in.gguf", "out.gguf", *options, d))[1] for d in ("cpu", "cuda")
    ]
    assert float(errors[1]) == pytest.approx(float(errors[0]), rel=0.02)


def test_llama_cpp_runs_the_result_at_least_as_well_as_its_own(run):
    source = real_model("distilbert/distilgpt2")
    Path("text.txt").write_text(english(5200))
    reading = ("-f", "text.txt", "-c", "256", "-t", "1")
    llama_cpp("llama-imatrix", "-m", source, *reading, "--no-ppl", "-o", "i.gguf")
    llama_cpp("llama-perplexity", "-m", source, *reading, "--kl-divergence-base", "base.kld")
    # Both keep the embedding and half of the layers, which saves three quarters of the time.
    kept = ("--token-embedding-type", "f16", "--tensor-type", r"blk\.[345]\.=f16")
    llama_cpp("llama-quantize", "--imatrix", "i.gguf", *kept, source, "theirs.gguf", "IQ4_XS")
    kept = ("--tensor", "token_embd=keep", "--tensor", "blk.[345].*=keep")
    run("quantize", source, "ours.gguf", "--format", "IQ4_XS", "--imatrix", "i.gguf", *kept)
    assert sorted(types("ours.gguf")) == sorted(types("theirs.gguf"))
    assert types("ours.gguf").count("IQ4_XS") >= 9

    def divergence(path):
        printed = llama_cpp(
            "llama-perplexity", "-m", path, *reading[2:], "--kl-divergence-base", "base.kld", "--kl-divergence"
        )
        return float(re.search(r"Mean +KLD: +(\S+)", printed)[1])

    assert 0 < divergence("ours.gguf") <= 1.03 * divergence("theirs.gguf")
