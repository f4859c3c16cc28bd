import sys
from types import ModuleType

import pytest

import qgen
from qgen.runtime.cuda import compilers
from qgen.runtime.cuda.gpus import TYPICAL


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Stands in for PyCUDA, and for an nvcc of some release that knows sm_90 but not sm_120."""

    def install(release):
        if release:
            (tmp_path / "nvcc").write_text(f"#!/bin/sh\necho Cuda compilation tools, release {release}, sm_90\n")
            (tmp_path / "nvcc").chmod(0o755)
        return compilers._PYCUDA

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("QGEN_COMPILER", raising=False)
    monkeypatch.setattr(compilers, "_PYCUDA", compilers.PyCuda())
    for name in ("pycuda", "pycuda.compiler", "pycuda.driver"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    return install


@pytest.mark.parametrize(
    ("release", "arch", "chosen"),
    [
        ("12.4", "sm_90a", "pycuda"),
        ("13.0", "sm_90a", "pycuda"),
        ("12.3", "sm_90a", "nvrtc"),
        ("11.8", "sm_90a", "nvrtc"),
        ("12.4", "sm_120", "nvrtc"),
        (None, "sm_90a", "nvrtc"),
    ],
)
def test_pycuda_is_the_default_only_where_it_can_compile(release, arch, chosen, install):
    install(release)
    assert compilers.cuda_compiler(gpus=[TYPICAL[arch]]).name == chosen


def test_pycuda_by_name_says_that_its_nvcc_is_too_old(install):
    with pytest.raises(qgen.Error, match=r"nvcc 12\.4 or later.*QGEN_COMPILER=nvrtc"):
        install("12.0").compile("", "sm_80")
