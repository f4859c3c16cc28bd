"""The kernels for all numbers of tokens are found by planning only some of those numbers. These need no vLLM."""

import pytest

import qgen
from qgen.runtime.cuda.gpus import typical_gpu
from qgen.runtime.cuda.plan.mmq import HopperMmq
from qgen.runtime.cuda.plan.rules import plan_for
from qgen.runtime.cuda.plan.table import store
from qgen.runtime.cuda.step import ahead
from qgen.runtime.problem import Problem, Segment

Q4_K, Q6_K = map(qgen.load_format, ("Q4_K", "Q6_K"))
DTYPES = ("x", "bfloat16"), ("y", "bfloat16")
DOWN = Problem(Q6_K, 4096, 14336, tokens=1, dtypes=DTYPES)
MIXED = {"operands": frozenset({"ids", "mix"}), "dtypes": (("ids", "int32"), ("mix", "float32"), *DTYPES)}
PRODUCTS = {
    "down": DOWN,
    "q, k and v": Problem(Q4_K, 4096, 4096, tokens=1, beside=(Segment(Q4_K, 1024), Segment(Q6_K, 1024)), dtypes=DTYPES),
    "experts": Problem(Q4_K, 2048, 768, tokens=8, experts=32, top_k=8, **MIXED),
}


def planned_one_by_one(gpu, product, most_tokens):
    problems = (product._replace(tokens=count * product.top_k) for count in range(1, most_tokens + 1))
    return {launch.kernel for problem in problems for launch in plan_for(gpu, problem).launches}


@pytest.mark.parametrize("arch", ["sm_86", "sm_90a"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_no_number_of_tokens_needs_another_kernel(name, arch):
    gpu, product = typical_gpu(arch), PRODUCTS[name]
    assert set(ahead.product_kernels(gpu, [product], 1030)) == planned_one_by_one(gpu, product, 1030)


def test_a_change_of_plan_between_two_tiles_is_found():
    """From 145 to 152 tokens no tiling needs a further tile, but adding up the splits grows dearer."""
    gpu, product = typical_gpu("sm_90a"), DOWN._replace(format=Q4_K)
    assert set(ahead.product_kernels(gpu, [product], 152)) == planned_one_by_one(gpu, product, 152)


def test_a_tuned_variant_for_a_single_number_of_tokens_is_found():
    gpu, odd = typical_gpu("sm_90a"), HopperMmq(tokens=8, columns=64, splits=7)
    by_rule = set(ahead.product_kernels(gpu, [DOWN], 48))
    store(gpu, DOWN, range(36, 37), odd)
    assert by_rule < set(ahead.product_kernels(gpu, [DOWN], 48)) == planned_one_by_one(gpu, DOWN, 48)


def test_most_numbers_of_tokens_are_not_planned(monkeypatch):
    planned = []
    monkeypatch.setattr(ahead, "plan_for", lambda gpu, problem: planned.append(problem) or plan_for(gpu, problem))
    ahead.product_kernels(typical_gpu("sm_90a"), [DOWN], 1024)
    assert len(planned) < 1024 / 3
