import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import assert_close, vulkan_or_skip

import qgen
from qgen.codegen import cases
from qgen.codegen.arguments import MATRIX, PRODUCT, REPACK, divisor
from qgen.runtime.problem import Problem
from qgen.runtime.vulkan import export
from qgen.runtime.vulkan.plan.table import TABLES, table_path
from qgen.runtime.vulkan.plan.variants import Mmvq

pytest.importorskip("slangpy")
BUILD = ("build", "my.quant", "--target", "vulkan", "--arch", "dots")


@pytest.fixture(autouse=True)
def few_token_counts(monkeypatch):
    monkeypatch.setattr(export, "_TOKENS", (3,))


def test_build_writes_source_and_spirv_and_keeps_the_users_files(run):
    assert "2 codes at once" in run(*BUILD)
    assert "up to date" in run(*BUILD, "--check")
    binaries = sorted(Path("generated/vulkan").rglob("*.spv"))
    assert [path.with_suffix(".slang").exists() for path in binaries] == [True] * 8
    for path in binaries if shutil.which("spirv-val") else ():
        subprocess.run(["spirv-val", "--target-env", "vulkan1.3", "--uniform-buffer-standard-layout", path], check=True)
    binaries[0].write_bytes(b"older")
    assert "1 written" in run(*BUILD)
    for path in (binaries[0].with_suffix(".slang"), Path("generated/vulkan/MY3/plans.json")):
        path.write_text("mine")
        assert f"did not write {path}" in run(*BUILD, status=1)
        assert path.read_text() == "mine"
        run(*BUILD, "--force")
    assert "there are dots, matrices" in run(*BUILD, "sm_80", status=1)


def test_an_engine_can_multiply_with_the_written_files_alone(run):
    """It borrows the device's memory and queue, but no plan, shader or table."""
    device, fmt, folder = vulkan_or_skip(), qgen.load_format("IQ4_NL"), Path("generated/vulkan")
    run("build", fmt.name, *BUILD[2:])
    storage, plans = (json.loads((folder / fmt.name / f"{name}.json").read_text()) for name in ("storage", "plans"))
    (plan,), rows = plans["plans"], 16
    columns, table = plan["columns"], device.to_device(np.array(storage["table"], np.uint32))

    def dispatch(shader, grid, arguments):
        pipeline = device._pipelines.make((folder / shader).read_bytes())
        device._commands.dispatch(pipeline, grid, arguments, table.pointer, waits=True)

    packed, x = cases.ordinary_weights(fmt, rows, columns), cases.gaussian_tokens(plan["tokens"], columns)
    arrays = {name: np.array(storage[name], np.int32) for name in ("outputs", "terms")} | {"packed": packed}
    given = {name: device.to_device(array) for name, array in arrays.items()}
    tiles, periods = (
        device.allocate(strip_bytes := columns // 256 * storage["tile_bytes"]),
        columns // storage["period"],
    )
    repack = REPACK(**{name: buffer.pointer for name, buffer in given.items()}, tiles=tiles.pointer, rows=rows)
    repack.strip_bytes, repack.periods, repack.output_count = strip_bytes, periods, len(storage["outputs"]) // 6
    repack.body_bytes, repack.period_bytes = packed.shape[1], packed.shape[1] // periods
    repack.period_tile_bytes = strip_bytes // periods
    dispatch("repack-threads256-to_tiles1.spv", (periods, 1, 1), repack)

    y = np.empty((len(x), rows), np.float32)
    held = {"x": device.to_device(x), "y": device.to_device(y), "scratch": device.allocate(plan["scratch_bytes"])}
    product = PRODUCT(**{name: buffer.pointer for name, buffer in held.items()}, weights=MATRIX(tiles=tiles.pointer))
    for name, value in (plan | {"rows": rows, "x_stride": 4 * columns, "sharing": 1}).items():
        if hasattr(product, name):
            setattr(product, name, value if isinstance(getattr(product, name), int) else divisor(value))
    first, last = plan["dispatches"]
    dispatch(first["shader"], first["grid"], product)
    dispatch(last["shader"], (1, 1, 1), product)
    device.download(held["y"].pointer, y)
    assert_close(y, x @ fmt.dequantize(packed).T)


@pytest.fixture
def timed(monkeypatch):
    """A device that is timed even if it is a CPU, briefly."""
    device = vulkan_or_skip()
    monkeypatch.setattr(device, "is_emulated", False)
    monkeypatch.setattr("qgen.runtime.vulkan.device._RUNS_A_ROUND", 1)
    monkeypatch.setattr("qgen.runtime.vulkan.device._WAKING_SECONDS", 0)
    monkeypatch.setattr("qgen.runtime.verify.bench._ROTATING_BYTES", 1)
    return device


def test_bench(run, timed):
    printed = run("bench", "Q4_0", "--device", "vulkan:0", "--shape", "16x256", "--tokens", "1,20")
    assert "of floor" in printed
    assert "On vulkan:0" in printed


def test_tune_writes_a_table_that_plans_then_follow(run, timed, monkeypatch):
    monkeypatch.setattr("qgen.runtime.vulkan.plan.tune.SPANS", (range(1, 2),))
    time = timed.microseconds
    monkeypatch.setattr(timed, "microseconds", lambda *given: time(*given[:2], 1) and next(times))
    times = iter([9, 1, 9, 9, 9, 9, 9, 9, 1, 9])  # the rules, six variants, and then the finalists
    problem = Problem(qgen.load_format("Q4_0"), 16, 256, tokens=1)
    assert len(timed.plan(problem).launches) == 1
    assert "88.9%" in run("tune", "Q4_0", "--device", "vulkan:0", "--shape", "16x256")
    assert TABLES.read(table_path(timed.gpu)) == {("Q4_0", 16, 256): {range(1, 2): Mmvq(1)}}
    assert len(timed.plan(problem).launches) == 2
