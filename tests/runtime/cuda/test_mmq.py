"""Each way to run MMQ, whether or not the rules choose it for a small matrix."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from support import assert_close, assert_same_bits, matrix, open_or_skip

import qgen
from qgen.codegen.cases import expert_ids, gaussian_tokens
from qgen.runtime import operations
from qgen.runtime.cuda import backend
from qgen.runtime.cuda.gpus import TYPICAL
from qgen.runtime.cuda.plan import surroundings
from qgen.runtime.cuda.plan.mmq import F16Mmq, HopperMmq, Int8Mmq
from qgen.runtime.cuda.plan.rules import plan_by_rule
from qgen.runtime.problem import Problem

SMALL = HopperMmq(tokens=16, columns=256, splits=1, warps=4)
TEAMS = HopperMmq(tokens=24, columns=64, splits=4, warps=4, teams=2, depth=3)
WAYS = {
    "partial sums": replace(SMALL, splits=3, depth=1),
    "a cluster": replace(SMALL, splits=3, cluster=True),
    "persistent": replace(SMALL, persistent=True),
    "teams in a cluster": replace(TEAMS, cluster=True),
    "persistent teams": replace(TEAMS, persistent=True),
    "portable f16": F16Mmq(tokens=16, warps=4, strips=2, splits=2),
    "portable int8": Int8Mmq(tokens=16, warps=4, strips=1, splits=2),
}


@pytest.fixture
def use(device, monkeypatch):
    """Makes all products take a variant, and returns the list of their plans."""
    if not device.gpu.has_wgmma:
        pytest.skip("these variants are Hopper's")
    monkeypatch.setattr(operations, "_launcher", operations._launcher.__wrapped__)

    def use(variant):
        def plan_for(gpu, problem):
            plans.append(variant.plan(gpu, problem))
            return plans[-1]

        plans = []
        monkeypatch.setattr(backend, "plan_for", plan_for)
        return plans

    return use


def bar(variant):
    return 2e-4 if variant.int8 else 1e-5


@pytest.mark.parametrize("variant", WAYS.values(), ids=WAYS)
def test_a_product_with_everything_fused(variant, device, use):
    """No size fills its tiles, and the splits differ in their scale and their number of panels."""
    rows, tokens = (75, 29) if device.is_emulated else (9003, 301)
    (up, ups), (gate, gates) = (matrix("IQ4_NL", rows, 1184, device, seed=seed) for seed in (0, 1))
    x, residual = gaussian_tokens(tokens, 1184) * np.geomspace(30, 1, 1184, dtype="f"), gaussian_tokens(tokens, rows)
    gains = (1 + gaussian_tokens(1, 1184)[0] / 4) / np.float32(np.linalg.norm(ups[0]))
    normed = x * gains / np.sqrt(np.square(x, dtype=float).mean(axis=1, keepdims=True) + 1e-5)
    logits = normed @ gates.T
    use(variant)
    y = qgen.matmul(x, up, norm=gains, gate=gate, residual=residual)
    assert_close(y - residual, normed @ ups.T * logits / (1 + np.exp(-logits)), 3 * bar(variant))


@pytest.mark.parametrize("way", ["teams in a cluster", "portable int8"])
def test_segments_with_groups_of_both_sizes(way, device, use):
    weights, values = zip(matrix("Q4_0", 70, 1024, device), matrix("Q6_K", 20, 1024, device), strict=True)
    use(WAYS[way])
    assert_close(qgen.matmul(x := gaussian_tokens(25, 1024), weights), x @ np.concatenate(values).T, bar(WAYS[way]))


def test_a_cluster_adds_what_a_further_kernel_would(device, use):
    (weights, _), x, results = matrix("IQ4_NL", 70, 1280, device), gaussian_tokens(21, 1280), {}
    for way in ("partial sums", "a cluster"):
        plans = use(WAYS[way])
        results[way] = qgen.matmul(x, weights), len(plans[0].launches)
    assert [launches for _, launches in results.values()] == [3, 2]
    assert_same_bits(*(y for y, _ in results.values()))


def test_tokens_that_are_longer_than_shared_memory(device, use):
    """Their largest values lie in each window in turn, and would overflow the scale of any other."""
    (weights, values), x = matrix("IQ4_NL", 16, 60000, device), gaussian_tokens(3, 60000)
    x[range(3), [5, 40000, 59999]] = 300
    plans = use(SMALL)
    assert_close(qgen.matmul(x, weights), x @ values.T, 1e-5)
    assert 2 * plans[0].members[0]["window"] < plans[0].problem.panels


@pytest.mark.parametrize("way", ["persistent", "portable int8"])
@pytest.mark.parametrize("is_ahead", [False, True], ids=["as they are prepared", "by a kernel of its own"])
def test_tokens_are_sorted_by_expert(way, is_ahead, device, use, monkeypatch):
    """With more experts than a thread block has threads, and one expert that fills several tiles."""
    monkeypatch.setattr(surroundings, "_MOST_COUNTED_IDS", 0 if is_ahead else 1 << 20)
    weights, values = matrix("IQ4_NL", 20, 64, device, experts=70)
    x, ids = gaussian_tokens(19, 64)[:, None], expert_ids(19, 3, 70) % 4 * 23
    ids[:, 0], ids[7, 1], ids[18] = 69, -1, -1
    plans = use(WAYS[way])
    exact = np.einsum("tc,tkrc->tkr", x[:, 0], values[ids]) * (ids >= 0)[..., None]
    for given in (x, x.repeat(3, axis=1)):
        assert_close(qgen.matmul_experts(given, weights, ids), exact, bar(WAYS[way]))
    assert [(len(plan.launches), plan.members[0]["fan_out"]) for plan in plans] == [
        (2 + is_ahead, 3),
        (2 + is_ahead, 1),
    ]


@pytest.mark.parametrize(("arch", "int8"), [(arch, arch not in ("sm_80", "sm_90a", "sm_100")) for arch in TYPICAL])
def test_only_the_cards_with_fast_f16_take_it(arch, int8):
    assert plan_by_rule(TYPICAL[arch], Problem(qgen.load_format("Q4_K"), 4096, 4096, 100)).int8 == int8


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Q4_K", "IQ2_XS", "Q8_0"])
def test_what_the_rules_choose_gives_the_same_right_result_again_and_again(name):
    """The emulator's copies and products end at once, so only a GPU shows a race between the warps."""
    device = open_or_skip("cuda")
    for rows, columns in ((320, 2048), (4096, 3584), (18944, 512)):
        weights, values = matrix(name, rows, columns, device)
        for tokens, dtype in product((17, 70, 128, 190, 500, 1100), ("float32", "float16")):
            x = (gaussian_tokens(tokens, columns) / max(1, np.abs(values).max())).astype(dtype)
            y = qgen.matmul(x, weights)
            assert_close(y[:, ::7], x.astype(float) @ values[::7].T)
            assert all(qgen.matmul(x, weights).tobytes() == y.tobytes() for _ in range(3))
