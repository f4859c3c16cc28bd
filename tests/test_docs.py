"""Runs the manual's examples, in order, in a folder that holds a tiny model."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from models import english, tiny_model
from support import ROOT, format_from, vulkan_or_skip

import qgen
from qgen.cli import build, main, parser
from qgen.cli.show import built_in_by_size, format_row
from qgen.runtime.cuda.plan.table import TABLES

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_LLAMA_CPP = "lora.md"  # test_fine_tuning.py follows it
NEEDS_A_GPU = ("bench", "tune")


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny_model(folder / "gpt2.gguf", "gpt2", num_hidden_layers=1)
    mix = ("--format", "Q4_K", "--tensor", "token_embd=keep")
    assert main(["quantize", str(folder / "gpt2.gguf"), str(folder / "model.gguf"), *mix]) == 0
    (folder / "text.txt").write_text(english(400))
    return folder


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["host", "gpu"])
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page.name != WITH_LLAMA_CPP], ids=lambda page: page.name
)
def test_examples(page, on_gpu, models, tmp_path, monkeypatch):
    shutil.copytree(models, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    usual_kernels = build.usual_kernels  # test_commands.py builds all of a format's kernels, and here a few will do
    monkeypatch.setattr(build, "usual_kernels", lambda *arguments: [*usual_kernels(*arguments)][:2])
    if page.name == "vulkan.md":
        vulkan_or_skip()
    names = {}
    for kind, text in blocks(page):
        if kind == "quant":
            name = re.search(r"^format +(\w+)", text, re.MULTILINE)[1]
            assert format_from(text, tmp_path, f"{name.lower()}.quant").name == name
        elif kind == "toml":
            Path("table.toml").write_text(text)
            assert TABLES.read(Path("table.toml"))
        elif kind == "python":
            stand_in = '"cpu"' if "qgen.torch" in text else '"emulator"'
            exec(text if on_gpu else text.replace('"cuda"', stand_in), names)
        for words in map(shlex.split, re.findall(r"^qgen .*", text, re.MULTILINE) if kind == "sh" else ()):
            parser().parse_args(words[1:])
            needs_peers = "--against" in words  # their times are not ours to ship
            if not needs_peers and ((words[1] in NEEDS_A_GPU) == on_gpu or words[1] == "fit"):  # its spec is timed
                assert main(words[1:]) == 0


def test_the_table_of_formats_is_that_of_the_specs():
    rows = ["| " + " | ".join(map(str, (*format_row(fmt), fmt.description))) + " |" for fmt in built_in_by_size()]
    assert (ROOT / "docs" / "formats.md").read_text("utf-8").splitlines()[-len(qgen.format_names()) :] == rows


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in re.findall(r"^#+-(.*)", target.read_text("utf-8").lower().replace(" ", "-"), re.MULTILINE)
