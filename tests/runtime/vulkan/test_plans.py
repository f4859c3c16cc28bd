"""The planner, for devices that are not here."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from support import FLOAT_FORMATS, UNLIKE, assert_close, assert_same_bits, matrix, vulkan_or_skip

import qgen
from qgen.codegen.cases import gaussian_tokens
from qgen.codegen.targets.vulkan.shaders import MatrixShape
from qgen.runtime import operations
from qgen.runtime.problem import Problem
from qgen.runtime.vulkan.fragments import Fragments
from qgen.runtime.vulkan.gpus import Gpu
from qgen.runtime.vulkan.plan.rules import plan_by_rule
from qgen.runtime.vulkan.plan.tune import candidates

G, T = np.divmod(np.arange(32), 4)
NVIDIA = np.array([16 * (G + 8 * row) + 2 * T + column for row in (0, 1) for column in (0, 1, 8, 9)])  # as measured
SHAPES = [None, *map(MatrixShape._make, [(16, 16, 16), (8, 16, 16), (8, 8, 16), (16, 8, 8)])]
GPUS = [Gpu("", subgroup=size, matrix=shape) for size, shape in product((8, 16, 32, 64), SHAPES)]
GPUS.append(Gpu("", 48 << 10, 132, 32, SHAPES[1], Fragments.of(NVIDIA)))


@pytest.mark.parametrize("name", [*UNLIKE, "IQ1_M", *FLOAT_FORMATS])
def test_every_product_has_a_plan_that_fits(name):
    fmt = qgen.parse_format(FLOAT_FORMATS[name]) if name in FLOAT_FORMATS else qgen.load_format(name)
    rng = np.random.default_rng(0)
    for gpu, tokens in product(GPUS, (1, 2, 3, 5, 8, 9, 40, 700)):
        rows, panels, experts, gated, invariant = (int(n) for n in 2 ** rng.uniform(0, [17, 8, 9, 1.5, 1.2]))
        problem = Problem(
            fmt, rows, 256 * panels, tokens, experts * (experts > 8), [None, "silu"][gated - 1], invariant > 1
        )
        for shader in (dispatch.shader for dispatch in plan_by_rule(gpu, problem).launches):
            assert dict(shader.constants).get("shared_bytes", 0) <= gpu.shared_bytes
            assert shader.threads % gpu.subgroup == 0


def test_no_order_of_a_matrixs_elements_is_assumed():
    rng = np.random.default_rng(0)
    for places in (NVIDIA, 16 * (NVIDIA // 16) + 4 * T + np.arange(8)[:, None] % 4):
        places = places[rng.permutation(8)]
        elements, word_places = Fragments.of(places)
        for (element, source), thread in product(enumerate(elements), range(32)):
            half, weight = divmod(source, 4)
            column = 2 * word_places[4 * T[thread] + weight // 2] + weight % 2
            assert places[element, thread] == 16 * (G[thread] + 8 * half) + column
    by_rows, with_copies = np.arange(256).reshape(32, 8).T, np.arange(256).reshape(16, 16).T.repeat(2, axis=1)
    for places in (by_rows, with_copies, NVIDIA % 16 * 16 + NVIDIA // 16, NVIDIA ^ 16, NVIDIA ^ (NVIDIA >> 7 << 1)):
        assert Fragments.of(places) is None


@pytest.mark.parametrize("arch", [None, "dots"])
@pytest.mark.parametrize("tokens", [3, 70])
def test_every_variant_that_tuning_tries_is_right(tokens, arch, monkeypatch):
    device = vulkan_or_skip(arch)
    weights, values = matrix("Q4_1", 150, 19 * 256 - 32, device)
    x, problem = gaussian_tokens(tokens, weights.columns), Problem(weights.format, *weights.shape, tokens)
    usual, plans = qgen.matmul(x, weights), candidates(device.gpu, problem)
    assert len(plans) > 3
    monkeypatch.setattr(operations, "_launcher", operations._launcher.__wrapped__)
    for plan in plans.values():
        monkeypatch.setattr(device, "plan", lambda _, plan=plan: plan)
        assert_close(y := qgen.matmul(x, weights), x @ values.T)
        if tokens <= device.small_batch:
            assert_same_bits(y, usual)


@pytest.mark.parametrize("cores", [1, 3, 7])
def test_teams_that_fill_no_workgroup(cores, monkeypatch):
    device = vulkan_or_skip()
    monkeypatch.setattr(device, "gpu", replace(device.gpu, cores=cores))
    monkeypatch.setattr(operations, "_launcher", operations._launcher.__wrapped__)
    (up, up_values), (gate, gate_values) = (matrix("Q4_1", 140, 37 * 256, device, seed=seed) for seed in (0, 1))
    for tokens in (1, 3):
        x = gaussian_tokens(tokens, up.columns) / np.float32(np.linalg.norm(gate_values[0]))
        assert_close(qgen.matmul(x, up), x @ up_values.T, 1e-3)
        logits = x @ gate_values.T
        assert_close(qgen.matmul(x, up, gate=gate), x @ up_values.T * logits / (1 + np.exp(-logits)), 1e-3)
