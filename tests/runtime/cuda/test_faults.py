"""Each fault is recovered from, or named, and loses nothing."""

import errno
import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import matrix

import qgen
from qgen.runtime.cache import cached
from qgen.runtime.cuda.driver import check, cuda
from qgen.runtime.devices import open_device

BUILD = """
import sys
from qgen.codegen.targets.cuda.kernels import GATHER
from qgen.runtime.cuda.compilers import cuda_compiler
sys.stdout.buffer.write(cuda_compiler("nvrtc").build(GATHER, "sm_80"))
"""
KILLED_WHILE_WRITING = """
import os, pathlib
from qgen.runtime.cache import cached
def write_half(path, data):
    path.open("wb", buffering=0).write(data[:20])
    os.kill(os.getpid(), 9)
pathlib.Path.write_bytes = write_half
cached(["key"], lambda: b"first")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("QGEN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_eight_processes_fill_one_cold_cache(folder):
    processes = [
        subprocess.Popen([sys.executable, "-W", "error", "-c", BUILD], stdout=subprocess.PIPE) for _ in range(8)
    ]
    (binary,) = {process.communicate()[0] for process in processes}
    (entry,) = folder.iterdir()
    assert binary.startswith(b"\x7fELF")
    assert entry.read_bytes().startswith(binary)


def test_a_process_that_is_killed_while_it_writes(folder):
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING]).returncode == -9
    assert cached(["key"], lambda: b"second") == b"second"
    assert cached(["key"], lambda: b"third") == b"second"


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_full_or_read_only_cache_still_serves_what_it_has(folder, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    cached(["old"], lambda: b"old")
    monkeypatch.setattr(Path, "write_bytes", refuse)
    with pytest.warns(UserWarning, match=os.strerror(number)):
        assert cached(["new"], lambda: b"new") == b"new"
    assert cached(["old"], refuse) == b"old"
    assert len(list(folder.iterdir())) == 1


@pytest.mark.gpu
def test_code_from_a_compiler_that_is_newer_than_the_driver():
    with pytest.raises(qgen.Error, match=r"driver is for CUDA .* update the driver"), open_device("cuda") as device:
        device._load(b".version 99.9\n.target sm_75\n.address_size 64\n.entry k() { ret; }\n", "k")


@pytest.mark.gpu
def test_gpu_memory_that_runs_out():
    weights, values = matrix("Q4_0", 1 << 20, 32, "cuda")
    with pytest.raises(qgen.Error, match="out of GPU memory: 1048576 MiB are needed"), weights.device:
        weights.device.allocate(1 << 40)
    with pytest.raises(qgen.Error, match="out of GPU memory"), weights.device:
        weights.device.take_scratch(1 << 40, 0)
    np.testing.assert_allclose(qgen.matmul(np.ones(32, np.float32), weights), values.sum(axis=1), atol=1e-3)


@pytest.mark.gpu
def test_weights_that_are_dropped_leak_nothing(monkeypatch):
    """Counts the driver's calls, since other processes change the GPU's free memory."""
    weights, _ = matrix("IQ4_KS", 16, 256, "cuda")
    packed, live, allocate, free = weights.packed(), set(), cuda.cuMemAlloc, cuda.cuMemFree
    monkeypatch.setattr(cuda, "cuMemAlloc", lambda size: (live.add(int(check(got := allocate(size)))), got)[1])
    monkeypatch.setattr(cuda, "cuMemFree", lambda pointer: (live.discard(int(pointer)), free(pointer))[1])
    gc.disable()
    try:
        for n in range(10000):
            weights = qgen.Weights(weights.format, packed)
            if n % 100 == 0:
                qgen.matmul(np.ones((3, 256), np.float32), weights)
        assert live == {weights.buffer.pointer}
    finally:
        gc.enable()
