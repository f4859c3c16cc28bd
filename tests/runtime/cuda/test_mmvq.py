"""MMVQ's staged tokens, and the alignment of its copies."""

from dataclasses import replace

import numpy as np
import pytest
from support import FLOAT_FORMATS, assert_close, assert_same_bits, every_format, gains_for, matrix, normed

import qgen
from qgen.codegen.cases import gaussian_tokens
from qgen.codegen.targets.cuda import kernels
from qgen.codegen.targets.cuda.target import CUDA
from qgen.runtime import operations
from qgen.runtime.cuda import backend
from qgen.runtime.cuda.gpus import TYPICAL
from qgen.runtime.cuda.plan import mmvq
from qgen.runtime.cuda.plan.resources import own_launch
from qgen.runtime.cuda.plan.rules import plan_by_rule
from qgen.runtime.problem import Problem

FLOATS = qgen.parse_format(next(iter(FLOAT_FORMATS.values())))
ROWS, COLUMNS = 88, 2048


def both_ways(multiply, variant, multiprocessors, monkeypatch):
    """Gives the result, which must not depend on staging. A warp has several panels, and several batches of strips."""
    monkeypatch.setattr(operations, "_launcher", operations._launcher.__wrapped__)
    monkeypatch.setattr(mmvq, "dense_splits", lambda _: 3)

    def result_of(own):
        def plan_for(gpu, problem):
            return own.plan(replace(gpu, multiprocessors=multiprocessors), problem)

        monkeypatch.setattr(backend, "plan_for", plan_for)
        return multiply()

    assert_same_bits(staged := result_of(replace(variant, staged=True)), result_of(variant))
    return staged


@pytest.mark.parametrize(("tokens", "tile"), [(3, 4), (7, 8), (11, 16)])
@pytest.mark.parametrize("fmt", [qgen.load_format("Q2_K"), qgen.load_format("IQ2_KS"), FLOATS], ids=lambda f: f.name)
def test_staged_tokens_that_do_not_fill_their_tile(fmt, tokens, tile, device, monkeypatch):
    (weights, values), x = matrix(fmt, ROWS, COLUMNS, device), gaussian_tokens(tokens, COLUMNS)
    variant = mmvq.Mmvq(tokens=tile, strips=2, registers=255, depth=1)
    assert_close(both_ways(lambda: qgen.matmul(x, weights), variant, 1, monkeypatch), x @ values.T)


def test_staged_tokens_of_unlike_segments(device, monkeypatch):
    weights, values = zip(*(matrix(fmt, ROWS, COLUMNS, device) for fmt in ("Q4_K", FLOATS, "Q6_K")), strict=True)
    x, gains = gaussian_tokens(5, COLUMNS), gains_for(COLUMNS)
    variant = mmvq.Mmvq(tokens=8, strips=1, registers=112, depth=1)
    y = both_ways(lambda: qgen.matmul(x, list(weights), norm=gains), variant, 3, monkeypatch)
    assert_close(y, normed(x, gains) @ np.concatenate(values).T)


@every_format
def test_copies_start_where_they_are_fast(fmt):
    decoder = CUDA.lower(fmt)
    rings = [kernels.ring(fmt, strips=1, depth=1, bulk=bulk).bytes for bulk in (False, True)]
    assert decoder.tile.size % 32 == 0
    assert all(size % 128 == 0 for size in (decoder.shared_table_bytes, *rings))


@pytest.mark.parametrize(
    ("arch", "rows", "columns", "is_staged"),
    [
        ("sm_90a", 4096, 14336, True),
        ("sm_90a", 512, 2560, False),  # a warp has one tile
        ("sm_90a", 17408, 5120, False),  # the sums would need more thread blocks
        ("sm_120", 4096, 14336, False),  # the stages do not fit
    ],
)
def test_the_rules_stage_tokens_only_where_there_is_room_and_need(arch, rows, columns, is_staged):
    plan = plan_by_rule(TYPICAL[arch], Problem(qgen.load_format("Q4_K"), rows, columns, 16))
    assert ("staged" in own_launch(plan).kernel.name) == is_staged
