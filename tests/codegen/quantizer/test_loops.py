"""The compiled loops against plain NumPy, and what can be known of their GPU side without a GPU."""

from types import SimpleNamespace

import numba
import numpy as np
import pytest
from support import assert_same_bits, format_from, unlike_formats

import qgen
from qgen.codegen.quantizer.groups import Groups
from qgen.codegen.quantizer.loops import feedback, gpu, nearest, steps, trials
from qgen.codegen.quantizer.loops.compiler import Loop
from qgen.codegen.quantizer.rounding import Rounder

MODULES = feedback, nearest, steps, trials
LOOPS = [loop for module in MODULES for loop in vars(module).values() if isinstance(loop, Loop)]
WEIGHTS = np.random.default_rng(0).normal(size=(40, 256))
INPUTS = np.random.default_rng(1).normal(size=(300, 256)).cumsum(axis=1)


def least_errors(entries, targets, importance):
    """By trying every entry [entries, width] for each code of targets [groups, weights]."""
    codes = [array.reshape(len(targets), -1, 1, entries.shape[1]) for array in (targets, importance)]
    return (codes[1] * (codes[0] - entries) ** 2).sum(axis=3).min(axis=2).sum(axis=1)


@pytest.mark.parametrize("name", ["Q4_0", "IQ4_NL"])
@pytest.mark.parametrize("size", [1, 2, 3, 6, 16, 48])
def test_groups_of_any_size_get_their_nearest_levels(name, size):
    fmt, values, importance = qgen.load_format(name), WEIGHTS[:, :96].astype(np.float32), INPUTS[:40, :96] ** 2
    groups = Groups(Rounder(np, fmt, 96), values, importance, size, has_offset=True)
    scale = np.full(groups.count, 1 / fmt.codebook.levels.max(), np.float32)
    targets = (values.reshape(-1, size) / groups.units[:, None] - 0.25) / scale[0]
    expected = scale[0] ** 2 * least_errors(fmt.codebook.levels[0], targets, importance.reshape(-1, size))
    for errors in (groups.measure(scale, 0 * scale + 0.25).error, groups.codes(scale, 0 * scale + 0.25)[1]):
        np.testing.assert_allclose(errors, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["IQ1_S", "IQ1_M", "IQ2_S", "IQ3_S", "IQ2_KL", "IQ1_KT"])
def test_a_grids_lists_lose_little_to_a_whole_search(name):
    fmt, values = qgen.load_format(name), WEIGHTS[:4].astype(np.float32)
    size, levels, importance = fmt.group_size(256), fmt.codebook.levels, np.exp(WEIGHTS[4:8])
    groups = Groups(Rounder(np, fmt, 256), values, importance, size, has_offset=False)
    spread = np.sqrt(np.square(levels, dtype=float).mean())
    scale = (1 / spread / groups.units).astype(np.float32)
    targets = (abs(values) if fmt.signs else values).reshape(-1, size) * spread
    least = np.min([least_errors(variant, targets, importance.reshape(-1, size)) for variant in levels], axis=0)
    assert 0.999 < (groups.errors(scale, groups.zeros) / scale**2).sum() / least.sum() < 1.05


@unlike_formats
def test_one_lane_at_a_time_gives_the_same_bytes(fmt, monkeypatch):
    def as_threads(loop, count, run=1):
        return lambda *arguments: [loop.body((first, first + run), *arguments) for first in range(0, count, run)[::-1]]

    expected = fmt.quantize(WEIGHTS, moments=INPUTS.T @ INPUTS)
    monkeypatch.setattr(Loop, "over", as_threads)
    assert_same_bits(fmt.quantize(WEIGHTS, moments=INPUTS.T @ INPUTS), expected)


@pytest.mark.parametrize("loop", LOOPS, ids=[loop.body.py_func.__name__ for loop in LOOPS])
def test_a_loop_has_one_signature_and_compiles_for_the_gpu(loop, monkeypatch, tmp_path):
    """Numba's cache can mix up two signatures that two processes store at once."""
    for name in ("Q4_K", "IQ1_M", "IQ4_KSS"):
        qgen.load_format(name).quantize(WEIGHTS[:1], moments=np.eye(256))
    format_from("format F\nblock 16\nfield c e4m3 per 1\nscale 1\nlevel c", tmp_path).quantize(WEIGHTS[:1])
    (signature,) = loop.body.signatures
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: SimpleNamespace(compute_capability=(7, 5)))
    types = numba.int64, numba.int64, numba.types.Tuple(signature[1:])
    ptx, _ = gpu.cuda.compile(gpu.kernel_of(loop.body), types, device=False, abi="numba", cc=(7, 5))
    assert ".entry" in ptx
    assert ".f64" not in ptx  # most GPUs are many times slower at it
