"""`qgen build`, `tune` and `bench --generate` on models, and what `qgen run` compiles while it starts."""

import pytest
import torch
from generating import Emulated, generate, padded
from models import changed_model, tiny_model

import qgen
from qgen.cli import main, tune
from qgen.gguf.file import Tensor
from qgen.models import placement, starting
from qgen.models.generation import places, timing
from qgen.models.launches import launches_of, model_kernels
from qgen.runtime.cuda import compilers
from qgen.runtime.cuda.gpus import typical_gpu
from qgen.runtime.cuda.plan import facts
from qgen.runtime.cuda.plan.mmq import HopperMmq
from qgen.runtime.cuda.plan.mmvq import Mmvq
from qgen.runtime.cuda.plan.rules import plan_by_rule, plan_for
from qgen.runtime.cuda.plan.table import HOPPER_TABLE, TABLES, store, table_path, tuned_variants
from qgen.runtime.cuda.step import batch
from qgen.runtime.cuda.step import tuning as chain_tuning
from qgen.runtime.devices import open_device
from qgen.runtime.problem import Problem
from qgen.runtime.tuning.search import Result
from qgen.runtime.tuning.tables import section_of
from qgen.runtime.verify import bench, gated
from qgen.runtime.verify.checks import Mismatch

H100 = typical_gpu("sm_90a")
SMALL = {"hidden_size": 128, "num_hidden_layers": 1, "max_position_embeddings": 1024}
ODD = Mmvq(tokens=1, strips=1, registers=80, depth=5)  # no rule chooses it


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launches")
    for name in ("llama", "qwen3_moe", "gpt2"):
        tiny_model(folder / f"{name}-f32.gguf", name, **SMALL, **{} if name == "gpt2" else {"head_dim": 64})
    bias = {"output.bias": torch.zeros(300).numpy()}
    for name, unfit in (("llama", "unfit"), ("qwen3_moe", "unfit_moe")):
        changed = changed_model(folder / f"{name}-f32.gguf", edit=lambda tensors: tensors.update(bias))
        changed.rename(folder / f"{unfit}-f32.gguf")
    paths = {name: folder / f"{name}.gguf" for name in ("llama", "qwen3_moe", "gpt2", "unfit", "unfit_moe")}
    for name, path in paths.items():
        assert (
            main(["quantize", str(folder / f"{name}-f32.gguf"), str(path), "--format", "Q8_0", "--threads", "1"]) == 0
        )
    return paths


@pytest.fixture
def short_passes(monkeypatch):
    monkeypatch.setattr(batch, "PASS_TOKENS", 32)


@pytest.fixture
def loaded(device, monkeypatch):
    """The kernels that are asked for. With the emulator, a model for "cuda" lies on the CPU and steps there."""
    if device.is_emulated:
        monkeypatch.setattr(places, "place_of", lambda _: Emulated(device))
        monkeypatch.setattr(placement, "checked_device", lambda name: torch.device("meta" if name == "meta" else "cpu"))
        monkeypatch.setattr(starting, "open_cuda_backend", lambda _: device)
    kernels, load = set(), device.load_kernels
    monkeypatch.setattr(device, "load_kernels", lambda wanted: (kernels.update(wanted := list(wanted)), load(wanted)))
    return kernels


@pytest.mark.usefixtures("short_passes")
@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gpt2", "unfit", "unfit_moe"])
def test_every_kernel_that_generating_loads_is_built(name, files, loaded, device, monkeypatch):
    if not device.is_emulated:
        monkeypatch.setattr(facts, "FEWEST_WEIGHTS", 0)
    is_fused = name in ("llama", "qwen3_moe")
    if device.is_emulated and not is_fused:
        pytest.skip("only the fused step runs in the emulator")
    file, model = qgen.read_gguf(files[name]), qgen.torch.load_model(files[name])
    longer = [[700], range(1, 17)] if is_fused and not device.is_emulated else []
    for lengths in ([3], [10, 1, 7], *longer):
        generate(model, *padded(*lengths), max_new_tokens=2, do_sample=len(lengths) > 1)
    assert len(loaded) > 3
    assert loaded <= set(model_kernels(file, launches_of(file, device.gpu), device.gpu))


def test_run_has_every_kernel_under_way_before_it_generates(files, loaded, monkeypatch, run):
    ahead, leave = set(), starting.Start.wait
    monkeypatch.setattr(starting.Start, "wait", lambda start: (leave(start), ahead.update(loaded)))
    assert "without the fused step" not in run("run", files["llama"], "the", "--max-tokens", 3, "--top-k", 5)
    assert loaded == ahead


@pytest.mark.usefixtures("short_passes")
def test_build_reads_no_weights_follows_the_table_and_writes_source_only_if_asked(files, run, monkeypatch, tmp_path):
    built = []
    monkeypatch.setattr(compilers.Compiler, "build", lambda _, kernel, arch: built.append(kernel) or b"code")
    monkeypatch.setattr(Tensor, "_packed_rows", None)
    down = Problem(qgen.load_format("Q8_0"), 128, 512, tokens=1, operands=frozenset(["residual"]))
    (tuned_kernel,) = (launch.kernel for launch in ODD.plan(H100, down).launches)
    build = ("build", files["llama"], "--arch", "sm_90a")
    assert "llama.gguf the fused step" in run(*build)
    assert tuned_kernel not in built
    store(H100, down, range(1, 2), ODD)
    run(*build)
    assert tuned_kernel in built
    assert "single products (its architecture, gpt2," in run("build", files["gpt2"])
    assert "need that" in run(*build, "--check", status=1)
    assert not (tmp_path / "generated").exists()
    run(*build, "--out", "source", "--source-only")
    assert (tmp_path / "source/Q8_0/sm_90a.cu").exists()


def test_a_model_off_the_fused_step_launches_its_gate_with_its_matrix(files):
    sections = {section_of(problem) for problem in launches_of(qgen.read_gguf(files["unfit"]), H100).problems}
    shapes = [(256, 128), (128, 128), (128, 256), (128, 512), (300, 128)]
    assert sections == {("Q8_0-gated", 512, 128), *(("Q8_0", *shape) for shape in shapes)}


def test_a_model_is_built_for_the_dtype_that_it_gets(files):
    file = qgen.read_gguf(files["llama"])
    assert [launches_of(file, typical_gpu(arch)).dtype for arch in ("sm_75", "sm_80")] == ["float32", "bfloat16"]


def test_a_model_that_qgen_cannot_load_is_its_matrices(files):
    file = qgen.read_gguf(files["qwen3_moe"])
    file.metadata["general.architecture"] = "other"
    problems, reason = launches_of(file, H100)
    assert "'other'" in reason
    assert {(96, 128, 4), (256, 128, 0)} <= {(problem.rows, problem.columns, problem.experts) for problem in problems}


def test_a_result_replaces_older_and_shipped_entries_for_its_tokens_alone():
    (name, rows, columns), entries = next(
        item for item in TABLES.read(HOPPER_TABLE).items() if len(item[1]) > 1 and "-" not in item[0][0]
    )
    problem, (dropped, *others) = Problem(qgen.load_format(name), rows, columns, tokens=1), entries

    def variants(*counts):
        return [tuned_variants(H100, problem._replace(tokens=count)) for count in counts]

    store(H100, problem, dropped, None)
    assert variants(*dropped) == [[]] * len(dropped)
    assert variants(*(span[0] for span in others)) == [[entries[span]] for span in others]
    TABLES.write(table_path(H100), H100.name, {section_of(problem): {range(1, 31): ODD}})
    store(H100, problem, range(3, 5), None)
    store(H100, problem, range(13, 25), mmq := HopperMmq(tokens=32, columns=256, splits=1))
    assert variants(2, 3, 4, 5, 16, 17, 24, 25) == [[ODD], [], [], [ODD], [], [mmq], [mmq], [ODD]]


def test_tune_stores_a_models_launches_as_it_goes(files, loaded, device, run, monkeypatch):
    """The second candidate always wins, and the tuning is interrupted after the first span."""

    def two_candidates(gpu, problem):
        return {None: plan_by_rule(gpu, problem), ODD: ODD.plan(gpu, problem)}

    def spans():
        yield range(1, 2)
        raise KeyboardInterrupt

    monkeypatch.setattr(tune, "open_device", lambda *_: device)
    monkeypatch.setattr(device, "is_emulated", False)
    monkeypatch.setattr(device, "compile", lambda plans: None)
    monkeypatch.setattr(tune, "tracked", lambda items, _: items and spans())
    monkeypatch.setattr(chain_tuning, "_DEPTH", 3)
    monkeypatch.setattr(chain_tuning, "candidates", two_candidates)
    monkeypatch.setattr(chain_tuning, "best_of", lambda *_: Result(ODD, 0.1))
    run("tune", files["llama"], status=130)
    sections = [("Q8_0-Q8_0-Q8_0-norm", 512, 128), ("Q8_0-residual", 128, 256), ("Q8_0-gated-norm", 512, 128)]
    expected = {section: {range(1, 2): ODD} for section in [*sections, ("Q8_0-residual", 128, 512)]}
    expected["Q8_0", 300, 128] = {range(1, 3): ODD}  # the output layer takes a token as two
    assert TABLES.read(table_path(device.gpu)) == expected


def test_a_gated_product_is_checked_while_it_is_timed(device, monkeypatch):
    if device.is_emulated:
        monkeypatch.setattr(device, "is_emulated", False)
        monkeypatch.setattr(device, "microseconds", lambda record, check, rounds: (record(0), check(), 1)[-1])
    monkeypatch.setattr(bench, "_ROTATING_BYTES", 0)
    fmt = qgen.load_format("Q8_0")
    rotation = gated.GatedRotation(fmt, bench.synthetic_weights(fmt, 32, 256), device)
    workload = gated.GatedWorkload(rotation, 3)
    assert workload.time(plan_for(device.gpu, rotation.problem(3)), 1) > 0
    with pytest.raises(Mismatch):
        workload.time(plan_for(device.gpu, rotation.problem(3)._replace(activation=None)), 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "section"),
    [("llama", "Q8_0-gated-norm"), ("qwen3_moe", "Q8_0-2of4-mix-residual"), ("unfit", "Q8_0-gated")],
)
def test_tune_on_a_gpu(name, section, files, run):
    assert f" {section} " in run("tune", files[name])
    assert section in {found for found, _, _ in TABLES.read(table_path(open_device("cuda").gpu))}


def test_bench_generate_prints_the_rates_and_how_the_model_ran(files, run, place, monkeypatch):
    monkeypatch.setattr(timing, "WRITTEN", 2)
    rates = timing.rates
    monkeypatch.setattr(timing, "rates", lambda model, *sizes: rates(model, *sizes)._make(100 * n for n in sizes))
    printed = run("bench", files["llama"], "--generate", "--device", place, "--sequences", "1,2", "--depth", 5)
    assert "1 5 100 500.0 2 5 200 500.0" in printed
    assert ("ran on the fused step" if place == "cuda" else "since it is not on a GPU") in printed
    too_deep = ("bench", files["gpt2"], "--generate", "--device", place, "--depth", 1022)
    assert "has 1024 positions" in run(*too_deep, status=1)
