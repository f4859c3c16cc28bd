import subprocess
import sys

import numpy as np
import pytest
from models import write_keys, write_model
from support import MY3, shared

import qgen
from qgen.cli.bench import _plot, _print
from qgen.cli.timings import Case, Timing, read_peers, write_timings
from qgen.runtime.cuda.plan.table import TABLES, table_path
from qgen.runtime.devices import open_device
from qgen.runtime.verify import checks


def test_build_writes_and_compiles_and_check_sees_stale_source(run, tmp_path):
    build = ("build", "my.quant", "--arch", "sm_90a", "--compiler", "nvrtc")
    assert "stale or missing" in run(*build, "--check", status=1)
    assert "MY3 prmt on constants" in run(*build)
    assert "up to date" in run(*build, "--check")
    assert "qgen_MY3_mmq_hopper" in (tmp_path / "generated/MY3/sm_90a.cu").read_text()
    (tmp_path / "my.quant").write_text(MY3.replace("47]", "48]"))
    assert "generated/MY3/decoder.cuh" in run(*build, "--check", status=1)


def test_build_overwrites_only_what_it_wrote(run, tmp_path):
    build = ("build", "my.quant", "--arch", "sm_90a", "--source-only", "--out", "proj")
    own = tmp_path / "proj/include/ptx.cuh"
    own.parent.mkdir(parents=True)
    own.write_text("// My own.\n")
    assert "did not write proj/include/ptx.cuh" in run(*build, status=1)
    assert (list(tmp_path.glob("proj/**/*.*")), own.read_text()) == ([own], "// My own.\n")
    run(*build, "--force")
    first_line, _, rest = own.read_text().partition("\n")
    for stale in (f"{first_line}\n// From another release.\n", rest):
        own.write_text(stale)
        assert "1 written" in run(*build)


def test_check_passes_a_format(run):
    assert "MY3" + " ok" * len(checks.CHECKS) in run("check", "my.quant", "--device", "emulator")


def test_check_fails_with_the_cause(run, monkeypatch):
    monkeypatch.setattr(checks, "INT8_NMSE", 1e-9)
    assert "Q4_0, products: NMSE" in run("check", "Q4_0", "--device", "emulator", status=1)


def test_check_passes_a_real_model(run, device, monkeypatch):
    if device.is_emulated:
        monkeypatch.setattr("qgen.cli.check._TOKENS", (8, 27))
    assert "All passed" in run("check", shared("models/real-tensors.gguf"), "--device", device.name)


def test_show(run):
    assert all(f" {name} " in run("show") for name in qgen.format_names())
    assert "0-7 dddddddd dddddddd cccccccc" in run("show", "q4_0")
    assert "3.1875 bits a weight: 128 weights in 51 bytes, after a header of 2" in run("show", "my.quant")
    for name in qgen.format_names():
        assert "." not in run("show", name).partition("A block")[2]  # every stored bit has its field


def test_any_text_can_be_shown_on_any_terminal(tmp_path, monkeypatch):
    (tmp_path / "my.quant").write_text(MY3.replace("An example.", "größer \x1b[2J [bold]"), "utf-8")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    printed = subprocess.check_output([sys.executable, "-m", "qgen", "show", tmp_path / "my.quant"])
    assert printed.startswith(rb"MY3: gr\xf6\xdfer \x1b[2J [bold]")


def test_show_a_model(run):
    assert "25 tensors" in run("show", shared("models/real-tensors.gguf"))


def test_a_models_sizes_come_first_and_layers_that_are_alike_share_a_row(run, tmp_path):
    keys = {"new.block_count": 11, "new.feed_forward_length": [64, 2048], "new.expert_count": 0}
    keys |= {"new.context_length": 8192, "new.embedding_length": "wide", "tokenizer.ggml.tokens": ["a", "b"]}
    up = {f"blk.{n}.up.weight": np.zeros((2, 4), "f2" if n in (3, 9, 10) else "f4") for n in (10, *range(10))}
    printed = run("show", write_keys(tmp_path / "m.gguf", keys, up | {"norm.weight": np.zeros(4, "f4")}, "new"))
    assert printed.startswith(
        "Architecture: new Layers: 11 Feed-forward width: 64 to 2,048 Context: 8,192 Vocabulary: 2 "
        "Weights: 92 in 320 B, which is 27.83 bits a weight tensor"
    )
    assert printed.endswith(
        "blk.*.up.weight 3, 9-10 F16 2 x 4 16 B blk.*.up.weight 0-2, 4-8 F32 2 x 4 32 B norm.weight F32 4 16 B "
        "12 tensors: 9 F32, 3 F16."
    )


def test_a_model_needs_no_suffix(run, tmp_path):
    write_model(tmp_path / "sha256-0a1b", {"a": np.zeros(3, np.float32)})
    assert "1 F32" in run("show", "sha256-0a1b")


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("model.safetensors", b"\x09" + bytes(7) + b'{"a": {}}\xff', "a safetensors file"),
        ("pytorch_model.bin", b"PK\3\4\xff", "a PyTorch checkpoint"),
        ("gpt2/config.json", b"{}", "a folder"),
    ],
)
def test_another_kind_of_model_is_named_with_the_way_to_convert_it(run, tmp_path, name, content, kind):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content)
    for words in (["show"], ["check"], ["quantize", "--format", "Q4_0"]):
        printed = run(*words, name.partition("/")[0], *["out.gguf"] * ("quantize" in words), status=1)
        assert kind in printed
        assert "convert_hf_to_gguf.py" in printed


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["show", "absent.gguf"], "No such file"),
        (["build", "Q9"], "unknown format 'Q9'"),
        (["build", "Q4_0", "--arch", "sm_70"], "unknown architecture 'sm_70'"),
        (["build", "Q4_0", "--out", "my.quant"], "Not a directory"),
        (["bench", "Q4_K", "--shape", "16x100"], "multiple of 256 columns, not 100"),
        (["bench", "Q4_K", "--against", "my.quant"], "my.quant is no table of times"),
        (["bench", "Q4_K", "--top-k", "2"], "needs --experts"),
        (["bench", "Q4_K", "--plot", "times.txt"], "must end in"),
        (["bench", "my.quant", "--tsv", "my.quant"], "is an input, and would be overwritten"),
        (["bench", "Q4_K", "--tsv", "my.quant"], "my.quant exists; --force overwrites it"),
        (["bench", "Q4_K", "--tsv", "t.svg", "--plot", "./t.svg"], "named for two outputs"),
        (["bench", "Q4_K", "--tsv", "."], "it is a folder"),
        (["bench", "Q4_K", "--device", "emulator"], "only a GPU can be timed"),
        (["bench", "--generate"], "needs GGUF files"),
        (["bench", "Q4_K", "--generate"], "needs GGUF files"),
        (["bench", "m.gguf", "--generate", "--tsv", "t.tsv"], "--tsv is for timing products"),
        (["bench", "Q4_K", "--depth", "5"], "need --generate"),
        (["tune", "Q4_K", "--device", "emulator"], "only a GPU can be timed"),
    ],
)
def test_a_refusal_is_one_message_and_no_traceback(run, words, cause):
    printed = run(*words, status=1)
    assert printed.startswith("qgen: ")
    assert cause in printed


def test_the_report_of_timings(tmp_path, capsys):
    timings = [
        Timing(Case("A", 1000, 1000, 0, 0, 1), 10, 5, 1e6, 20),
        Timing(Case("B", 1000, 1000, 0, 0, 1), 5, 4, 1e6, 40),
        Timing(Case("C", 1000, 1000, 8, 2, 50), 100, 4, 1e6, None),
    ]
    _print(timings)
    printed = " ".join(capsys.readouterr().out.split())
    assert "A 1000 x 1000 1 10.0 100 0.2 50% 2.00" in printed
    assert "C 1000 x 1000, 2 of 8 50 100.0 10 2.0 4% -" in printed
    assert printed.endswith("1 2 7.1 4.00 2.00 A")
    write_timings(tmp_path / "t.tsv", [*timings, timings[0]._replace(us=12)])
    assert read_peers(tmp_path / "t.tsv") == {timing.case: timing.us for timing in timings}
    _plot(tmp_path / "t.svg", timings, "a GPU")
    assert "Geometric mean of 2 formats" in (tmp_path / "t.svg").read_text()


TIMES = "peer\tformat\trows\tcolumns\texperts\ttop_k\ttokens\tus\nx\tQ4_K\t16\t256\t0\t0\t1\t2.5\n"


@pytest.mark.parametrize(
    "text",
    [
        TIMES.upper(),
        TIMES.replace("\t", ","),
        TIMES.replace("\t", ";"),
        TIMES.replace("\t", " \t ").replace("top_k", "Top K"),
        "\ufeffMy times\r\n\r\n" + TIMES.replace("\n", "\t\r\n\t\t\r\n"),
        TIMES.replace("256", "256.0") + "# measured again\n" + TIMES.replace("2.5", "3"),
    ],
)
def test_a_table_of_times_as_people_save_it(tmp_path, text):
    (tmp_path / "t.tsv").write_bytes(text.encode())
    assert read_peers(tmp_path / "t.tsv") == {Case("Q4_K", 16, 256, 0, 0, 1): 2.5}


@pytest.mark.parametrize(("old", "new"), [("2.5", "2,5"), ("2.5", "-1"), ("256", "1.000"), ("256", ""), ("Q4_K", "")])
def test_a_bad_cell_is_named(tmp_path, old, new):
    (tmp_path / "t.tsv").write_text(TIMES.replace(old, new))
    with pytest.raises(qgen.Error, match=f"t.tsv:2: (us|columns|format) is '{new}'"):
        read_peers(tmp_path / "t.tsv")


@pytest.mark.gpu
def test_bench(run, tmp_path):
    bench = ("bench", "my.quant", "--shape", "512x1024", "--tokens", "1,20")
    assert "of floor" in run(*bench, "--tsv", "t.tsv")
    assert "speed-up" in run(*bench, "--against", "t.tsv", "--plot", "t.png", "--dtype", "float16")
    assert (tmp_path / "t.png").stat().st_size
    assert "2 of 8" in run(*bench, "--experts", "8", "--top-k", "2", "--batch-invariant")
    assert "would be overwritten" in run(*bench, "--against", "t.tsv", "--tsv", "t.tsv", status=1)


@pytest.mark.gpu
def test_tune_adds_to_the_gpus_table(run):
    for shape in ("512x1024", "256x512"):
        assert "Written to" in run("tune", "Q4_0", "--shape", shape)
    assert set(TABLES.read(table_path(open_device("cuda").gpu))) == {("Q4_0", 512, 1024), ("Q4_0", 256, 512)}
