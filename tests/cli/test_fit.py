"""`qgen fit`."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from models import english, tiny_model, write_model
from support import MY3, ROOT

import qgen
from qgen.gguf.imatrix import write_imatrix

MATRIX = (0.02 * np.random.default_rng(0).standard_t(4, (40, 256))).astype(np.float16)
NAME = "blk.0.ffn_up.weight"


@pytest.fixture(autouse=True)
def model(tmp_path):
    write_model(tmp_path / "in.gguf", {NAME: MATRIX, "blk.0.ffn_down.weight": MATRIX[:, :48].copy()})


def test_the_result_stands_alone_and_is_no_built_in_format(run):
    shutil.copytree(ROOT / "formats", "formats")
    printed = run("fit", "in.gguf", "formats/IQ4_NL.quant", "iq4_nl.quant")
    shutil.rmtree("formats")
    before, after = map(float, re.search(r"fell from (\S+) to (\S+)\.", printed).groups())
    assert after < before
    assert "the format IQ4_NL_FIT, with steps fitted to 8960 weights. They come from 1 of the layers' 2" in printed
    fmt, start = qgen.load_format("iq4_nl.quant"), qgen.load_format("IQ4_NL")
    assert (fmt.name, fmt.id, fmt.source.tables) == ("IQ4_NL_FIT", None, ())
    assert fmt.description == f"{start.description} Fitted from IQ4_NL to the weights of in.gguf."
    assert "llama.cpp lacks IQ4_NL_FIT" in run("quantize", "in.gguf", "out.gguf", "--format", "iq4_nl.quant")
    assert qgen.read_gguf("out.gguf")[NAME].format.means_the_same(fmt)
    run("fit", "in.gguf", "iq4_nl", "again.quant")
    assert Path("again.quant").read_text() == fmt.source.text.replace("IQ4_NL_FIT", "AGAIN")


@pytest.mark.parametrize(
    ("stem", "name"),
    [("my-own", "MY_OWN"), ("my3", "MY3_FIT"), ("q4_k_m", "Q4_K_M_FIT"), ("3", "MY3_3"), ("é", "MY3_FIT")],
)
def test_the_format_is_named_after_its_file(run, stem, name, monkeypatch):
    monkeypatch.setattr("qgen.codegen.quantizer.fitting.learning.ROUNDS", 1)
    run("fit", "in.gguf", "my.quant", f"{stem}.quant")
    assert qgen.load_format(f"{stem}.quant").name == name


def test_an_importance_matrix_counts(run):
    importance = np.random.default_rng(0).lognormal(0, 2, (1, 256))
    write_imatrix(Path("i.gguf"), {NAME: (importance, np.ones(1))}, "text", 1, 1)
    assert "none with importance" in run("fit", "in.gguf", "my.quant", "a.quant")
    assert "1 with importance" in run("fit", "in.gguf", "my.quant", "b.quant", "--imatrix", "i.gguf")
    assert not qgen.load_format("a.quant").means_the_same(qgen.load_format("b.quant"))


def test_a_text_gives_a_file_and_a_transformers_model_the_same_importance(run, tmp_path):
    tiny_model(tmp_path / "m.gguf", "gpt2", num_hidden_layers=1, hidden_size=64).save_pretrained("folder")
    qgen.torch.load_tokenizer("m.gguf").save_pretrained("folder")
    Path("text.txt").write_text(english(400))
    levels = []
    for words in ("m.gguf --text text.txt", "folder --text text.txt", "m.gguf"):
        model, *options = words.split()
        printed = run("fit", model, "IQ4_NL", "out.quant", "--force", *options)
        assert f"4 matrices, {4 if options else 'none'} with" in printed
        levels.append(qgen.load_format("out.quant").codebook.levels.tolist())
    assert levels[0] == levels[1] != levels[2]


REFUSED = {
    "in.gguf my.quant my.quant --force": "my.quant is an input",
    "in.gguf my.quant link.quant --force": "link.quant is an input",
    "in.gguf filed.quant steps.quant --force": "steps.quant is an input",
    "in.gguf my.quant in.gguf --force": "in.gguf is an input",
    "in.gguf my.quant filed.quant": "filed.quant exists; --force",
    "in.gguf my.quant nan.gguf --force": "the output is a spec, so name it nan.quant",
    "in.gguf Q4_K_M out.quant": "Q4_K_M is a mix",
    "in.gguf Q4_0 out.quant": "write `table steps[n < 16, j < 1] = n - 8` and `level steps[code]`",
    "in.gguf IQ2_KT out.quant": "take fewer entries",
    "in.gguf wide.quant out.quant": "a format's block must divide 48 or 256",
    "in.gguf my.quant out.quant --text my.quant": "--imatrix works without running it",
    "nan.gguf my.quant out.quant": f"tensor {NAME}: the weights hold a NaN",
    "zeros.gguf my.quant out.quant": "only 0 weights to learn them from",
    "absent.gguf my.quant out.quant": "absent.gguf",
    "folder my.quant out.quant --imatrix in.gguf": "--text works for it",
}


@pytest.mark.parametrize(("words", "cause"), REFUSED.items(), ids=REFUSED)
def test_a_refusal_changes_no_file(run, words, cause, tmp_path):
    Path("link.quant").symlink_to("my.quant")
    Path("steps.quant").write_text("\n".join("01234567"))
    Path("filed.quant").write_text(re.sub(r"= \[.*", '= "steps.quant"', MY3))
    Path("wide.quant").write_text(MY3.replace("128", "512"))
    for name, factor in (("nan", np.nan), ("zeros", 0)):
        write_model(tmp_path / f"{name}.gguf", {NAME: MATRIX * np.float16(factor)})
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert cause in run("fit", *words.split(), status=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
