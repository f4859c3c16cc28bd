from dataclasses import replace

import numpy as np
import pytest
from support import assert_same_bits, every_format, matrix

import qgen
from qgen.codegen.cases import gaussian_tokens
from qgen.runtime import operations
from qgen.runtime.cuda import backend
from qgen.runtime.cuda.gpus import TYPICAL
from qgen.runtime.cuda.plan.mmq import HopperMmq, Int8Mmq
from qgen.runtime.cuda.plan.mmvq import Mmvq
from qgen.runtime.cuda.plan.rules import plan_by_rule, plan_for
from qgen.runtime.cuda.plan.table import HOPPER_TABLE, TABLES, table_path
from qgen.runtime.cuda.plan.tune import candidates
from qgen.runtime.devices import open_device
from qgen.runtime.problem import Problem, Segment
from qgen.runtime.tuning.tables import section_of
from qgen.runtime.verify.bench import synthetic_weights
from qgen.runtime.verify.checks import require_close

GPU = TYPICAL["sm_89"]
FORMAT = qgen.load_format("Q4_K")

# As version 1 writes it. Every later release must read this.
STORED = """\
# Written by `qgen tune` on "RTX 4090". Token counts that are absent follow the rules.
version = 1

[formats.Q4_K.4096x4096]
1 = { kernel = "mmvq", tokens = 1, strips = 1, registers = 64, depth = 3, late = true }
3-4 = { kernel = "mmvq", tokens = 4, strips = 1, registers = 112, depth = 1, blocks = 2 }
17-32 = { kernel = "mmq_int8", tokens = 16, warps = 4, strips = 1, splits = 3 }
97-128 = { kernel = "mmq_hopper", tokens = 128, columns = 64, splits = 2, resident = 2 }
"""


def test_a_table_is_read_and_written_back_unchanged(tmp_path):
    (tmp_path / "t.toml").write_bytes(b"\xef\xbb\xbf" + STORED.replace("\n", "\r\n").encode())
    table = TABLES.read(tmp_path / "t.toml")
    assert table["Q4_K", 4096, 4096] == {
        range(1, 2): Mmvq(tokens=1, strips=1, registers=64, depth=3, late=True),
        range(3, 5): Mmvq(tokens=4, strips=1, registers=112, depth=1, resident=2),
        range(17, 33): Int8Mmq(tokens=16, warps=4, strips=1, splits=3),
        range(97, 129): HopperMmq(tokens=128, columns=64, splits=2, resident=2),
    }
    TABLES.write(tmp_path / "t.toml", GPU.name, table)
    assert (tmp_path / "t.toml").read_text() == STORED


def test_the_runtime_follows_its_gpus_table_and_otherwise_the_rules():
    table_path(GPU).write_text(STORED)

    def differs(gpu, shape):
        return plan_for(gpu, shape).launches != plan_by_rule(gpu, shape).launches

    assert plan_for(GPU, Problem(FORMAT, 4096, 4096, 20)).members[0]["splits"] == 3
    assert [n for n in (1, 2, 16, 17, 32, 33, 128) if differs(GPU, Problem(FORMAT, 4096, 4096, n))] == [1, 17, 32]
    assert not differs(GPU, Problem(FORMAT, 4096, 8192, 1))
    assert not differs(replace(GPU, name="RTX 4080"), Problem(FORMAT, 4096, 4096, 1))
    assert plan_for(GPU, Problem(FORMAT, 4096, 4096, 20, invariant=True)).members[0]["splits"] != 3


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("splits = 3 }", "splits = 3", "line 7"),
        ("version = 1", "version = 2", "its version is 2"),
        ("depth = 3", "depth = 300", "cannot have depth = 300"),
        ("depth = 3", "depth = true", "cannot have depth = True"),
        ("depth = 3", "deep = 3", "cannot have deep"),
        ("depth = 3,", "", "lacks depth"),
        ('"mmvq"', '"other"', "is none of"),
        ("17-32", "9-32", "must use mmvq"),
        ("17-32", "many", "no range of tokens"),
        ("4096x4096", "square", "no shape"),
        ("[formats.Q4_K.4096x4096]", "[formats]", "kernel is no shape"),
        ("# Written", "\udcff", "utf-8"),
    ],
)
def test_a_damaged_table_gets_a_clear_error(old, new, cause):
    table_path(GPU).write_text(STORED.replace(old, new), errors="surrogateescape")
    with pytest.raises(qgen.Error, match=cause) as raised:
        plan_for(GPU, Problem(FORMAT, 64, 256, 1))
    assert f"{table_path(GPU)} is damaged" in str(raised.value)


def problem_in(section, tokens):
    name, rows, columns = section
    words = name.split("-")
    first, *others = (qgen.load_format(word) for word in words if word[0].isupper())
    top_k, experts = next((map(int, word.split("of")) for word in words if word[0].isdigit()), (1, 0))
    beside, operands = tuple(Segment(fmt, 512) for fmt in others), frozenset(words) & {"norm", "mix", "residual"}
    problem = Problem(first, rows - 512 * len(others), columns, max(tokens, top_k), experts, top_k=top_k)
    return problem._replace(beside=beside, operands=operands, activation="silu" if "gated" in words else None)


def test_every_shipped_entry_fits_a_hopper_gpu():
    table = TABLES.read(HOPPER_TABLE)
    assert len(table) >= 30
    for section, entries in table.items():
        for tokens, variant in entries.items():
            for problem in (problem_in(section, tokens[0]), problem_in(section, tokens[-1])):
                assert section_of(problem) == section
                assert variant.plan(TYPICAL["sm_90a"], problem)


def run_entry(weights, values, variant, tokens, monkeypatch):
    """`values` are the last rows."""
    plan = variant.plan(weights.device.gpu, Problem(weights.format, *weights.shape, tokens))
    monkeypatch.setattr(operations, "_launcher", getattr(operations._launcher, "__wrapped__", operations._launcher))
    monkeypatch.setattr(backend, "plan_for", lambda *_: plan)
    x = gaussian_tokens(tokens, weights.columns)
    require_close(qgen.matmul(x, weights)[:, -len(values) :], x @ values.T, plan, slack=3)


def test_each_shipped_variant_multiplies_in_the_emulator(monkeypatch):
    """With the first format that it is shipped for, on a small matrix."""
    uses = {}
    for section, entries in TABLES.read(HOPPER_TABLE).items():
        for tokens, variant in entries.items():
            problem = problem_in(section, tokens[0])
            uses.setdefault(variant, (problem.format.name, 1 if problem.experts else min(tokens[0], 40)))
    for variant, (name, tokens) in uses.items():
        run_entry(*matrix(name, 70, 2048, "emulator"), variant, tokens, monkeypatch)


@pytest.mark.gpu
@every_format
def test_each_shipped_entry_multiplies(fmt, monkeypatch):
    if not open_device("cuda").gpu.has_wgmma:
        pytest.skip("the shipped table is for Hopper")
    for (name, rows, columns), entries in TABLES.read(HOPPER_TABLE).items():
        if name == fmt.name:
            packed = synthetic_weights(fmt, rows, columns)
            weights, values = qgen.Weights(fmt, packed), fmt.dequantize(packed[-200:]).astype(np.float64)
            for tokens, variant in entries.items():
                for count in (tokens[0], tokens[-1]):
                    run_entry(weights, values, variant, count, monkeypatch)


@pytest.mark.parametrize("name", ["Q4_K", "Q2_K"])
def test_no_mmvq_variant_and_no_number_of_multiprocessors_changes_a_bit(name, device, monkeypatch):
    weights, _ = matrix(name, 4096 if not device.is_emulated else 100, 2816, device)
    x = gaussian_tokens(16, 2816)
    expected, tried = qgen.matmul(x, weights), set()
    monkeypatch.setattr(operations, "_launcher", operations._launcher.__wrapped__)
    for tokens in (1, 2, 4, 8, 16):
        for gpu in (device.gpu, replace(device.gpu, multiprocessors=3)):
            for variant, plan in candidates(gpu, Problem(weights.format, *weights.shape, tokens)).items():
                monkeypatch.setattr(backend, "plan_for", lambda *_, plan=plan: plan)
                assert_same_bits(qgen.matmul(x[:tokens], weights), expected[:tokens])
                tried.add(variant)
    assert len(tried) > 20
    assert np.isfinite(expected).all()
