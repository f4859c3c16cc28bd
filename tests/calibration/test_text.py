"""`qgen quantize --text` and `qgen compare --text`."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from models import changed_model, english, fuse_attention, real_model, tiny_model, write_model
from support import ROOT

import qgen
from qgen.calibration import files, sequence
from qgen.calibration.hollow import HollowModel
from qgen.calibration.replay import Replay
from qgen.gguf.imatrix import read_imatrix, write_imatrix
from qgen.torch.evaluation import Evaluation, decoded_model, importance_sums

SMALL = {"hidden_size": 64, "intermediate_size": 128}
TEXT = english(2400)


@pytest.fixture(autouse=True)
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT[:1600])


def fuse_experts(tensors):
    for layer in range(2):
        halves = [tensors.pop(f"blk.{layer}.ffn_{part}_exps.weight") for part in ("gate", "up")]
        tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1)


KINDS = {
    "gpt2": ("gpt2", {"hidden_size": 64}, None),
    "llama": ("llama", SMALL | {"attention_bias": True}, None),
    "tied and fused": ("llama", SMALL | {"tie_word_embeddings": True}, fuse_attention),
    "scaled residuals": ("granite", SMALL | {"head_dim": 16, "residual_multiplier": 4.0, "num_hidden_layers": 4}, None),
    "shared experts": ("qwen2_moe", SMALL, None),
    "fused experts": ("qwen3_moe", SMALL, fuse_experts),
}


def write_kind(kind, folder):
    arch, changes, edit = KINDS[kind]
    model = tiny_model(path := folder / "m.gguf", arch, **changes)
    if edit:
        changed_model(path, edit=edit).replace(path)
    return model


def divergences(source, studied, scored):
    """Writes the studied text's importance to i.gguf, and gives a function that scores a file on the other text."""
    file = qgen.read_gguf(source)
    cutter, original = HollowModel(file, "cpu").cutter(), decoded_model(file, "cpu")
    write_imatrix(Path("i.gguf"), importance_sums(original, file, cutter.chunks(studied, 99, "")), "text", 1, 1)
    evaluation = Evaluation(original, cutter.chunks(scored, 99, ""))
    return lambda path: evaluation.score(decoded_model(qgen.read_gguf(path), "cpu")).divergence


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_at_a_time_gives_the_models_logits(kind, tmp_path):
    original, hollow = write_kind(kind, tmp_path), HollowModel(qgen.read_gguf(tmp_path / "m.gguf"), "cpu")
    chunks = hollow.cutter().chunks(TEXT, 2, "")
    replay = Replay(hollow.model, hollow.chain, hollow.subject(chunks, 2).batches)
    for link in hollow.chain:
        with hollow.loaded(link):
            held = [other for other in (*hollow.chain, hollow.output) if not next(other.parameters()).is_meta]
            assert held == [link]
            replay.finish_link()
    with hollow.loaded(None):
        torch.testing.assert_close(replay.output(0).logits, original(chunks).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_text_beats_its_importance_matrix(kind, run, tmp_path):
    write_kind(kind, tmp_path)
    divergence, options = divergences("m.gguf", TEXT[:1600], TEXT[1600:]), ("--format", "Q4_0", "--pure")
    run("quantize", "m.gguf", "plain.gguf", *options, "--imatrix", "i.gguf")
    printed = run("quantize", "m.gguf", "out.gguf", *options, "--text", "text.txt", "--device", "cpu")
    assert "16 x 96 tokens, on the device cpu" in printed
    assert divergence("out.gguf") < 0.7 * divergence("plain.gguf")
    ours, plain = map(qgen.read_gguf, ("out.gguf", "plain.gguf"))
    same = [name for name in ours if ours[name].format and np.array_equal(ours[name].packed, plain[name].packed)]
    assert same == ["token_embd.weight"] * ("output.weight" in ours)
    assert not list(tmp_path.glob(".qgen*"))


def test_a_text_serves_a_format_with_a_side_scale_too(run, tmp_path):
    write_kind("fused experts", tmp_path)
    divergence, options = divergences("m.gguf", TEXT[:1600], TEXT[1600:]), ("--format", "F8_E4M3")
    run("quantize", "m.gguf", "plain.gguf", *options)
    run("quantize", "m.gguf", "out.gguf", *options, "--text", "text.txt", "--device", "cpu")
    assert divergence("out.gguf") < 0.7 * divergence("plain.gguf")


def test_a_rotated_format_with_float_levels_gains_too(run, tmp_path):
    write_kind("gpt2", tmp_path)
    lines = "block 64", "rotate hadamard 64", "field d bf16", "field c u3 per 1", "scale d", "level c - 3.5"
    Path("my.quant").write_text("\n".join(["format TURNED", *lines]))
    divergence, options = divergences("m.gguf", TEXT[:1600], TEXT[1600:]), ("--format", "my.quant", "--pure")
    run("quantize", "m.gguf", "plain.gguf", *options, "--imatrix", "i.gguf", "--threads", 1)
    run("quantize", "m.gguf", "out.gguf", *options, "--text", "text.txt", "--threads", 1)
    assert divergence("out.gguf") < 0.7 * divergence("plain.gguf")


def test_a_real_model_is_better_on_another_kind_of_text(run):
    source, studied = real_model("distilbert/distilgpt2"), english(5200)
    Path("text.txt").write_text(studied)
    licence = " ".join((ROOT / "LICENSE").read_text().split())
    divergence = divergences(source, studied, licence)
    for name in ("Q4_0", "Q2_K"):
        options = "--format", "keep", "--tensor", f"blk.1.attn_*={name}", "--force", "--threads", 1
        run("quantize", source, "plain.gguf", *options, "--imatrix", "i.gguf")
        run("quantize", source, "out.gguf", *options, "--text", "text.txt")
        assert divergence("out.gguf") < divergence("plain.gguf")


@pytest.mark.parametrize(
    "choice", ["--format Q4_K_M", "--format my.quant --imatrix i.gguf", "--like like.gguf --tensor attn_k=BF16"]
)
def test_a_text_changes_no_type_and_gives_the_same_bytes_again(run, tmp_path, choice):
    tiny_model(tmp_path / "m.gguf", "llama", num_hidden_layers=1, hidden_size=64, intermediate_size=256)
    divergence = divergences("m.gguf", TEXT[:1600], TEXT[1600:])
    run("quantize", "m.gguf", "like.gguf", "--format", "Q5_0", "--tensor", "attn_v=Q8_0", "--tensor", "ffn_up=keep")
    run("quantize", "m.gguf", "plain.gguf", *choice.split())
    for name in ("out.gguf", "again.gguf"):
        run("quantize", "m.gguf", name, *choice.split(), "--text", "text.txt")
    ours, plain = (
        [tensor.type_name for tensor in qgen.read_gguf(name).values()] for name in ("out.gguf", "plain.gguf")
    )
    assert ours == plain
    assert divergence("out.gguf") < divergence("plain.gguf")
    assert Path("out.gguf").read_bytes() == Path("again.gguf").read_bytes()


def test_an_expert_that_no_token_reaches_follows_the_importance_matrix(run, tmp_path, monkeypatch):
    tiny_model(tmp_path / "m.gguf", "qwen3_moe", num_hidden_layers=1, **SMALL)
    name, method = "blk.0.ffn_down_exps.weight", sequence._Sequence._quantize_experts
    importance = np.random.default_rng(0).lognormal(0, 2, (4, 96)).astype(np.float32)
    write_imatrix(Path("i.gguf"), {name: (importance, np.ones(4))}, "text", 1, 1)

    def without_the_last(self, module, original, x, ids, shares):
        method(self, module, original, x, ids.clamp(max=2), shares)

    monkeypatch.setattr(sequence._Sequence, "_quantize_experts", without_the_last)
    run("quantize", "m.gguf", "out.gguf", "--format", "Q4_0", "--text", "text.txt", "--imatrix", "i.gguf")
    exact, fmt = qgen.read_gguf("m.gguf")[name].dequantize()[3], qgen.load_format("Q4_0")
    versions = qgen.read_gguf("out.gguf")[name].packed[3], fmt.quantize(exact, importance[3]), fmt.quantize(exact)
    ours, weighted, plain = ((importance[3] * (fmt.dequantize(packed) - exact) ** 2).sum() for packed in versions)
    assert ours < 1.01 * weighted < 0.8 * plain


def test_refusals(run, tmp_path):
    tiny_model(tmp_path / "m.gguf", "llama", num_hidden_layers=1, **SMALL)
    write_model(tmp_path / "other.gguf", {"blk.0.ffn_up.weight": np.ones((32, 32), np.float32)}, arch="mamba")
    changed_model(tmp_path / "m.gguf", edit=lambda tensors: tensors["blk.0.ffn_norm.weight"].fill(np.nan))
    Path("empty.txt").write_text("")
    Path("short.txt").write_text("A few words.")
    for words, cause in [
        ("m.gguf --text empty.txt", "empty.txt has 0 tokens; at least 128"),
        ("m.gguf --text short.txt", "short.txt has 12 tokens"),
        ("m.gguf --text absent.txt", "cannot read absent.txt"),
        ("m.gguf --text m.gguf", "not UTF-8 text"),
        ("other.gguf --text text.txt", "architecture 'mamba'; qgen loads llama"),
        ("changed.gguf --text text.txt", "the inputs or weights of blk.0.ffn_gate.weight hold a NaN"),
    ]:
        model, *options = words.split()
        assert cause in run("quantize", model, "out.gguf", "--format", "Q4_0", *options, status=1)
    assert "is an input" in run("quantize", "m.gguf", "text.txt", "--bits=9", "--text=text.txt", "--force", status=1)
    assert not Path("out.gguf").exists() and not list(tmp_path.glob(".qgen*"))
    program = "import sys, qgen.cli; sys.modules['torch'] = None; sys.exit(qgen.cli.main())"
    words = "quantize", "m.gguf", "out.gguf", "--format", "Q4_0", "--text", "text.txt"
    assert (
        "the extra [torch]"
        in subprocess.run([sys.executable, "-c", program, *words], capture_output=True).stderr.decode()
    )


def test_a_long_text_is_sampled_from_end_to_end(tmp_path):
    tiny_model(tmp_path / "m.gguf", "gpt2", num_hidden_layers=1, hidden_size=64)
    cutter = HollowModel(qgen.read_gguf(tmp_path / "m.gguf"), "cpu").cutter()
    chunks = cutter.chunks("".join(letter * 100_000 for letter in "abc"), 3, "")
    assert cutter.tokenizer.decode(chunks[:, 50]) == "abc"


def test_compare_scores_the_file_that_quantize_writes_on_other_text(run, tmp_path, monkeypatch):
    write_kind("tied and fused", tmp_path)
    studied, quantize = [], files.Calibration.quantize
    monkeypatch.setattr(
        files.Calibration, "quantize", lambda self, *a: studied.append(self.chunks) or quantize(self, *a)
    )
    Path("half.txt").write_text(TEXT[:800])
    printed = run("compare", "m.gguf", "Q4_1", "--nearby", "0", "--text", "text.txt", "--save-imatrix", "saved.gguf")
    summary = run("quantize", "m.gguf", "out.gguf", "--format", "Q4_1", "--text", "half.txt")
    assert torch.equal(*studied)
    bits, error, _, divergence = re.search(r"Q4_1 (\S+) (\S+) (\S+) (\S+)", printed).groups()
    assert divergence == f"{divergences('m.gguf', TEXT[:800], TEXT[800:1600])('out.gguf'):.5f}"
    assert f"error of {error};" in summary
    assert float(bits) == pytest.approx(float(re.search(r"(\S+) bits a weight", summary)[1]), abs=0.006)
    layers = {name for name in qgen.read_gguf("m.gguf") if re.match(r"blk(?!.*norm)", name)}
    assert set(read_imatrix(Path("saved.gguf"))) == layers


@pytest.mark.parametrize("kind", ["gpt2", "shared experts"])
def test_compare_takes_a_transformers_folder(run, tmp_path, kind):
    write_kind(kind, tmp_path).save_pretrained("folder")
    qgen.torch.load_tokenizer("m.gguf").save_pretrained("folder")
    kept = "--pure", "--tensor", "token_embd=keep", *("--tensor", "output=keep") * (kind != "gpt2")

    def figures(model, *options):
        printed = run("compare", model, "Q4_0", "--nearby", "0", *options)
        return [*map(float, re.search(r"Q4_0 ([\d. ]+)", printed)[1].split())]

    assert figures("folder") == pytest.approx(figures("m.gguf"), rel=0.01)
    bits, *scores = figures("folder", "--text", "text.txt")
    assert bits == 4.5
    assert scores == pytest.approx(figures("m.gguf", "--text", "text.txt", *kept)[1:], rel=0.2)
    assert "name a GGUF file's tensors" in run("compare", "folder", "Q4_0", "--imatrix", "m.gguf", status=1)
    assert "is no GGUF file, and transformers cannot load it" in run("compare", ".", "Q4_0", status=1)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_on_the_gpu(kind, run, tmp_path):
    pytest.importorskip("cupy")
    write_kind(kind, tmp_path)
    divergence, options = divergences("m.gguf", TEXT[:1600], TEXT[1600:]), ("--bits", "7", "--text", "text.txt")
    assert "on the device cuda" in run("quantize", "m.gguf", "gpu.gguf", *options)
    run("quantize", "m.gguf", "cpu.gguf", *options, "--device", "cpu")
    assert divergence("gpu.gguf") == pytest.approx(divergence("cpu.gguf"), rel=0.3)
