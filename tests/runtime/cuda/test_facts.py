"""A large product's kernels are compiled for its sizes, types and operands. They give the general kernels' bits."""

import ml_dtypes
import pytest
from support import UNLIKE, assert_same_bits, matrix

import qgen
from qgen.codegen.cases import expert_ids, gaussian_tokens
from qgen.runtime import operations
from qgen.runtime.arrays import Layout
from qgen.runtime.cuda.gpus import TYPICAL
from qgen.runtime.cuda.plan import facts
from qgen.runtime.cuda.plan.rules import plan_for
from qgen.runtime.launcher import Launcher
from qgen.runtime.signatures import Signature

COLUMNS = 2304


def tokens_of(count, columns, dtype, seed=0):
    return (gaussian_tokens(count, columns, seed) / 16).astype(dtype)


def segments(name, tokens, device):
    weights = [matrix(one, rows, COLUMNS, device)[0] for one, rows in ((name, 96), (name, 32), ("Q6_K", 32))]
    return qgen.matmul(tokens_of(tokens, COLUMNS, "float32"), weights, norm=tokens_of(1, COLUMNS, "float16")[0])


def gated_and_ragged(name, tokens, device):
    up, gate = (matrix(name, 70, COLUMNS, device, seed=seed)[0] for seed in (0, 1))
    bias, gate_bias = tokens_of(2, 70, "float32")
    options = {"bias": bias, "gate_bias": gate_bias, "residual": tokens_of(tokens, 70, "float16")}
    return qgen.matmul(tokens_of(tokens, COLUMNS, "float16"), up, gate=gate, activation="gelu_tanh", **options)


def in_place(name, tokens, device):
    x, h = tokens_of(tokens, COLUMNS, ml_dtypes.bfloat16), tokens_of(tokens, 144, "float32")
    return qgen.matmul(x, matrix(name, 144, COLUMNS, device)[0], residual=h, out=h)


def mixed_experts(name, tokens, device):
    weights, ids = matrix(name, 48, 512, device, experts=6)[0], expert_ids(tokens, 2, 6)
    x, ids[0, 0] = tokens_of(2 * tokens, 512, ml_dtypes.bfloat16).reshape(tokens, 2, -1), -1
    options = {"bias": tokens_of(6, 48, "float16"), "mix": tokens_of(tokens, 2, "float32")}
    return qgen.matmul_experts(x, weights, ids, **options)


def assert_facts_change_no_bit(product, monkeypatch):
    results = []
    for fewest in (1 << 60, 0):
        monkeypatch.setattr(facts, "FEWEST_WEIGHTS", fewest)
        operations._launcher.cache_clear()
        results.append(product())
    operations._launcher.cache_clear()
    assert results[0].any()
    assert_same_bits(*results)


@pytest.mark.parametrize(
    ("product", "tokens"), [(segments, 5), (gated_and_ragged, 1), (in_place, 150), (mixed_experts, 30)]
)
def test_each_kind_of_product(product, tokens, device, monkeypatch):
    assert_facts_change_no_bit(lambda: product("Q4_K", tokens, device), monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("any_device", ["cuda", "cuda/sm_75", "cuda/sm_80"], indirect=True)
@pytest.mark.parametrize("product", [segments, gated_and_ragged, in_place, mixed_experts])
def test_each_kind_in_each_kernel(product, any_device, monkeypatch):
    for name, tokens in zip(UNLIKE, (1, 2, 3, 8, 100, 16, 40, 3000), strict=True):
        assert_facts_change_no_bit(lambda: product(name, tokens, any_device), monkeypatch)  # noqa: B023


def planned(rows, tokens, dtype="float16"):
    x = Layout.contiguous((tokens, 4096), dtype)
    problem, layouts = Signature(((qgen.load_format("Q4_K"), (rows, 4096)),), (("x", x),)).checked()
    return plan_for(TYPICAL["sm_90a"], problem), layouts


def test_only_large_products_have_facts_and_none_is_about_the_number_of_tokens():
    def kernels(*sizes):
        return [launch.kernel for launch in planned(*sizes)[0].launches]

    assert not any(kernel.facts for kernel in kernels(32, 8))
    assert all(("columns", 4096) in kernel.facts for kernel in kernels(4096, 8) + kernels(4096, 500))
    assert kernels(4096, 5) == kernels(4096, 8)
    assert kernels(4096, 500) == kernels(4096, 501)


def test_a_plan_is_not_launched_on_other_types():
    with pytest.raises(AssertionError, match="other arrays"):
        Launcher(qgen.runtime.devices.open_device("emulator"), planned(32, 1)[0], planned(32, 1, "float32")[1])
