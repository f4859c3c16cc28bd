"""What can be known of the loops' GPU side without a GPU."""

from types import SimpleNamespace

import numba
import numpy as np
import pytest
from support import assert_same_bits, unlike_formats

import qgen
from qgen.codegen.quantizer.loops import feedback, gpu, steps, trials
from qgen.codegen.quantizer.loops.compiler import Loop

LOOPS = [loop for module in (feedback, steps, trials) for loop in vars(module).values() if isinstance(loop, Loop)]
WEIGHTS = np.random.default_rng(0).normal(size=(40, 256))
INPUTS = np.random.default_rng(1).normal(size=(300, 256)).cumsum(axis=1)


@unlike_formats
def test_one_lane_at_a_time_gives_the_same_bytes(fmt, monkeypatch):
    def as_threads(loop, count, run=1):
        return lambda *arguments: [loop.body((first, first + run), *arguments) for first in range(0, count, run)[::-1]]

    expected = fmt.quantize(WEIGHTS, moments=INPUTS.T @ INPUTS)
    monkeypatch.setattr(Loop, "over", as_threads)
    assert_same_bits(fmt.quantize(WEIGHTS, moments=INPUTS.T @ INPUTS), expected)


@pytest.mark.parametrize("loop", LOOPS, ids=[loop.body.py_func.__name__ for loop in LOOPS])
def test_a_loop_has_one_signature_and_compiles_for_the_gpu(loop, monkeypatch):
    """Numba's cache can mix up two signatures that two processes store at once."""
    for name in ("Q4_K", "IQ1_M", "IQ4_KSS"):
        qgen.load_format(name).quantize(WEIGHTS[:1], moments=np.eye(256))
    (signature,) = loop.body.signatures
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: SimpleNamespace(compute_capability=(7, 5)))
    types = numba.int64, numba.int64, numba.types.Tuple(signature[1:])
    ptx, _ = gpu.cuda.compile(gpu.kernel_of(loop.body), types, device=False, abi="numba", cc=(7, 5))
    assert ".entry" in ptx
    assert ".f64" not in ptx  # most GPUs are many times slower at it
