"""`qgen quantize --size` and `--bits`."""

import itertools
import re
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from models import changed_model, english, tiny_model

import qgen
from qgen.calibration import sensitivity
from qgen.calibration.hollow import HollowModel
from qgen.cli.options import byte_count
from qgen.codegen.format import built_in_data
from qgen.convert.budget import best_picks
from qgen.convert.programs import formats_lacking
from qgen.torch.evaluation import decoded_model

AMONG = "--among", "Q4_0,Q5_1,Q8_0"


@pytest.fixture
def model(tmp_path):
    (tmp_path / "text.txt").write_text(english(600))
    tiny_model(tmp_path / "m.gguf", "llama", hidden_size=64, intermediate_size=256)
    return tmp_path / "m.gguf"


def types(path="out.gguf"):
    return {name: tensor.type_name for name, tensor in qgen.read_gguf(path).items() if len(tensor.shape) > 1}


def test_the_picks_are_the_best_of_all():
    rng = np.random.default_rng(0)
    for room in (0, 3, 17, 40, 10**15):
        sizes, costs = [np.array([0, *np.sort(rng.integers(0, 15, 3))]) for _ in range(5)], list(rng.random((5, 4)))

        def total(lists, picks):
            return sum(own[pick] for own, pick in zip(lists, picks, strict=True))

        fitting = [picks for picks in itertools.product(range(4), repeat=5) if total(sizes, picks) <= room]
        assert tuple(best_picks(sizes, costs, room)) == min(fitting, key=lambda picks: total(costs, picks))


@pytest.mark.parametrize("among", ["Q4_0,Q5_1,Q8_0", "Q2_K,my.quant,Q4_0"])
def test_the_size_is_never_passed_and_is_nearly_reached(run, model, among):
    command = "quantize", model, "out.gguf", "--among", among, "--tensor", "blk.0.attn_q=F16", "--force", "--size"
    least = int(re.search(r"smallest file has (\d+) bytes", run(*command, "1kB", status=1))[1])
    assert "does not fit" in run(*command, least - 1, status=1)
    for size in (least, least + 1400, least + 2700, least + 30_000):
        planned = run(*command, size, "--dry-run")
        run(*command, size)
        assert size - 8000 < Path("out.gguf").stat().st_size <= size
        assert f"({Path('out.gguf').stat().st_size} bytes)" in planned
        assert types()["blk.0.attn_q.weight"] == "F16"
    run(*command, "1TB")
    assert set(types().values()) == {"F16", "F32"}


def test_experts_stay_packed_so_that_the_file_loads(run, tmp_path):
    tiny_model(tmp_path / "m.gguf", "qwen3_moe", hidden_size=64, num_hidden_layers=1)
    run("quantize", "m.gguf", "out.gguf", "--size", "1TB", *AMONG)
    assert {kind for name, kind in types().items() if "exps" in name} == {"Q8_0"}
    qgen.torch.load_model("out.gguf", "cpu")


def test_bits_are_those_of_the_whole_file_in_formats_that_llama_cpp_runs(run, model):
    printed = run("quantize", model, "out.gguf", "--bits", "5.5")
    assert 5.4 < float(re.search(r"(\S+) bits a weight", printed)[1]) <= 5.5
    assert not formats_lacking(map(qgen.load_format, built_in_data("mixes/sizes.toml")["formats"]))["llama.cpp"]


def test_a_text_gives_the_bits_to_the_matrices_that_matter(run, model):
    def quieten(layer):
        return lambda tensors: tensors[f"blk.{layer}.ffn_down.weight"].__imul__(0.01)

    for quiet, loud in ((0, 1), (1, 0)):
        changed = changed_model(model, edit=quieten(quiet))
        command = "quantize", changed, "out.gguf", "--bits", "7", *AMONG, "--text", "text.txt", "--force"
        planned, _ = run(*command, "--dry-run"), run(*command)
        assert all(f"{name} {kind} " in planned for name, kind in types().items())
        assert types()[f"blk.{quiet}.ffn_up.weight"] == "Q4_0" != types()[f"blk.{loud}.ffn_up.weight"]


@pytest.mark.parametrize("arch", ["gpt2", "qwen3_moe"])
def test_a_sensitivity_predicts_the_divergence_that_noise_causes(arch, tmp_path, monkeypatch):
    every_expert = {"num_experts_per_tok": 4} if "moe" in arch else {}  # no gradient shows a router changing its mind
    tiny_model(path := tmp_path / "m.gguf", arch, hidden_size=64, **every_expert)
    monkeypatch.setattr(sensitivity, "_CHUNKS", 12)
    hollow, rng = HollowModel(qgen.read_gguf(path), "cpu"), np.random.default_rng(0)
    chunks = hollow.cutter().chunks(english(1400), 12, "")
    found = sensitivity.survey(hollow, chunks, nullcontext).sensitivities

    def predictions(path):
        with torch.no_grad():
            return decoded_model(qgen.read_gguf(path), "cpu")(chunks).logits.double().log_softmax(dim=-1)

    original, down = predictions(path), "blk.0.ffn_down_exps.weight" if "moe" in arch else "blk.0.ffn_down.weight"
    for name in ("token_embd.weight", down, "blk.1.attn_output.weight"):
        noise = 1e-4 * rng.normal(size=hollow.file[name].shape)
        noisy = predictions(changed_model(path, edit=lambda tensors, n=name, e=noise: tensors[n].__iadd__(e)))
        divergence = float((original.exp() * (original - noisy)).sum(dim=-1).mean())
        assert 0.5 < 1e-8 * found[name].rows.sum() / divergence < 2


def test_few_bits_need_a_text_or_an_importance_matrix(run, model):
    command = "quantize", model, "out.gguf", "--format", "keep", "--tensor", "ffn_down=Q2_K", "--force"
    assert "would get 2.62 bits a weight" in run(*command, status=1)
    assert "this is refused" in run(*command, "--dry-run")
    assert not Path("out.gguf").exists()
    run(*command, "--text", "text.txt")


def test_options_that_contradict_each_other(run, model):
    for words, cause in [
        ("--size 1MB --pure", "--size gives each its own"),
        ("--format Q4_0 --among Q8_0", "--among needs --size or --bits"),
        ("--bits 5 --among Q4_K_M", "is a mix"),
        ("--size 0", "does not fit into 0 bytes"),
    ]:
        assert cause in run("quantize", model, "out.gguf", *words.split(), status=1)


def test_sizes_are_read_exactly():
    texts = "4.2GB", "900MiB", "123", "1.1 kb", "2g"
    assert [*map(byte_count, texts)] == [4_200_000_000, 900 << 20, 123, 1100, 2 * 10**9]
