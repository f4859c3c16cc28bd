"""The emulator must notice the faults that a GPU would show only now and then."""

from dataclasses import replace

import pytest
from support import assert_close, matrix

import qgen
from qgen.codegen.cases import gaussian_tokens
from qgen.runtime.cuda import backend, compilers
from qgen.runtime.cuda.emulator import Emulator
from qgen.runtime.cuda.plan.mmq import HopperMmq
from qgen.runtime.cuda.plan.rules import plan_for

WAIT, ROUND = "    wait_when_ready();\n", "\n    if constexpr (ROUNDS_TOKENS)"


def assert_is_noticed(tokens, line, instead, cause, monkeypatch):
    """A kernel with a changed line fails, and the next launch is none the worse."""
    source, x = compilers.whole_source, gaussian_tokens(tokens, 512)
    with monkeypatch.context() as patch, pytest.raises(qgen.Error, match=cause):
        patch.setattr(compilers, "whole_source", lambda *given, **more: source(*given, **more).replace(line, instead))
        qgen.matmul(x, matrix("Q4_0", 64, 512, Emulator("sm_90a"))[0])
    weights, values = matrix("Q4_0", 64, 512, "emulator")
    assert_close(qgen.matmul(x, weights), x @ values.T)


@pytest.mark.parametrize(
    ("tokens", "line", "instead", "cause"),
    [
        (1, WAIT + ROUND, ROUND, "mmvq.*a read before wait_for_inputs"),
        (1, WAIT + ROUND, f"if (threadIdx.x < 32) {WAIT}{ROUND}", "a read before wait_for"),
        (1, WAIT + ROUND, f"*p.y = 0; {WAIT}{ROUND}", "a write before wait_for_inputs"),
        (27, "begin);\n            wait_when_ready();", "begin);", "mmq_hopper.*a read before wait_for_inputs"),
    ],
    ids=["no wait", "one warp waits", "an early write", "an early bulk copy"],
)
def test_a_kernel_that_does_not_wait_for_its_inputs(tokens, line, instead, cause, monkeypatch):
    assert_is_noticed(tokens, line, instead, cause, monkeypatch)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("load1(p.y - 1);", "a read outside every buffer"),
        ("load1(p.y + 256);", "a read outside every buffer"),
        ("load4(p.y + 2);", "a misaligned read"),
        ("p.y[-1] = 0;", "a write outside a buffer"),
        ("p.y[256] = 0;", "a write outside a buffer"),
        ("assume(threadIdx.x != 7);", "a false assumption"),
        ("if (threadIdx.x == 7) sync_threads();", "went different ways"),
    ],
)
def test_a_stray_access_or_lane(statement, cause, monkeypatch):
    """The result has 256 bytes."""
    assert_is_noticed(1, ROUND, statement + ROUND, cause, monkeypatch)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (
            "if (p.in_cluster) arrive_in_cluster_unordered(), wait_for_cluster();",
            "the shared memory of a thread block that is gone",
        ),
        ("release(previous);", "deadlock"),
    ],
)
def test_a_missing_step_between_warps_or_thread_blocks(line, cause, monkeypatch):
    variant = HopperMmq(tokens=16, columns=128, splits=2, warps=4, cluster=True)
    monkeypatch.setattr(backend, "plan_for", variant.plan)
    source = compilers.whole_source
    monkeypatch.setattr(compilers, "whole_source", lambda *given, **more: source(*given, **more).replace(line, ""))
    with pytest.raises(qgen.Error, match=cause):
        qgen.matmul(gaussian_tokens(9, 2560), matrix("Q4_0", 16, 2560, Emulator("sm_90a"))[0])


def test_idle_shared_memory_hides_no_overrun(monkeypatch):
    def too_little(*given):
        plan = plan_for(*given)
        prepare, product = plan.launches
        assert product.idle_bytes > 1024
        return replace(plan, launches=(prepare, product._replace(shared_bytes=product.shared_bytes - 16)))

    monkeypatch.setattr(backend, "plan_for", too_little)
    weights, _ = matrix("Q4_0", 64, 512, Emulator("sm_90a"))
    with pytest.raises(qgen.Error, match="past the end of shared memory"):
        qgen.matmul(gaussian_tokens(8, 512), weights)
