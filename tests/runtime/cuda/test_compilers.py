import sys
from types import ModuleType, SimpleNamespace

import pytest

import qgen
from qgen.codegen.targets.cuda.kernels import GATHER
from qgen.runtime.cuda import compilers, nvrtc
from qgen.runtime.cuda.gpus import TYPICAL, Gpu
from qgen.runtime.devices import open_device


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Stands in for PyCUDA, and for an nvcc of some release that knows sm_90 but not sm_120."""

    def install(release):
        if release:
            (tmp_path / "nvcc").write_text(f"#!/bin/sh\necho Cuda compilation tools, release {release}, sm_90\n")
            (tmp_path / "nvcc").chmod(0o755)
        return compilers._PYCUDA

    monkeypatch.setattr(compilers, "driver_release", lambda: (13, 0))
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


def test_an_nvcc_of_a_later_cuda_than_the_drivers_is_passed_over(install, monkeypatch):
    install("13.0")
    monkeypatch.setattr(compilers, "driver_release", lambda: (12, 8))
    monkeypatch.setattr(nvrtc, "library", {12: SimpleNamespace(release=(12, 8), capabilities={90})}.get)
    assert compilers.cuda_compiler(gpus=[TYPICAL["sm_90a"]]).title == "nvrtc 12.8"


KNOWN = {(12, 1): {90}, (12, 6): {90}, (12, 9): {90, 120}, (13, 0): {90, 110, 120}}


@pytest.mark.parametrize(
    ("name", "installed", "driver", "arch", "outcome"),
    [
        ("nvrtc", [(12, 9), (13, 0)], (13, 0), "sm_90a", "nvrtc 13.0"),
        ("nvrtc", [(12, 9), (13, 0)], None, "sm_90a", "nvrtc 13.0"),
        ("nvrtc", [(12, 9), (13, 0)], (12, 6), "sm_90a", "nvrtc 12.9"),
        ("nvrtc", [(12, 9)], (13, 0), "sm_120", "nvrtc 12.9"),
        ("nvrtc12", [(12, 9), (13, 0)], (13, 0), "sm_90a", "nvrtc 12.9"),
        ("nvrtc13", [(12, 9), (13, 0)], (12, 6), "sm_90a", "nvrtc 13.0"),
        ("nvrtc", [(13, 0)], (12, 8), "sm_90a", "NVRTC 12 is not installed.*--upgrade nvidia-cuda-nvrtc-cu12`"),
        ("nvrtc", [(12, 1)], (12, 8), "sm_90a", "12.1 is older than 12.4.*--upgrade nvidia-cuda-nvrtc-cu12`"),
        ("nvrtc", [(12, 6)], (12, 8), "sm_120", "12.6 does not know sm_120.*--upgrade nvidia-cuda-nvrtc-cu12`"),
        ("nvrtc", [(12, 9)], (13, 0), "sm_110", "13 is not installed.*not know sm_110.*--upgrade nvidia-cuda-nvrtc`"),
    ],
)
def test_the_nvrtc_fits_the_driver_and_the_gpu(name, installed, driver, arch, outcome, monkeypatch):
    libraries = {release[0]: SimpleNamespace(release=release, capabilities=KNOWN[release]) for release in installed}
    monkeypatch.setattr(nvrtc, "library", libraries.get)
    monkeypatch.setattr(compilers, "driver_release", lambda: driver)
    gpus = [Gpu("some GPU", arch, 100, 99 << 10)]
    if outcome.startswith("nvrtc"):
        assert compilers.cuda_compiler(name, gpus).title == outcome
    else:
        with pytest.raises(qgen.Error, match=outcome):
            compilers.cuda_compiler(name, gpus)


def test_both_nvrtcs_work_in_one_process_and_share_no_cached_code():
    if not all(map(nvrtc.library, nvrtc.WHEELS)):
        pytest.skip("only one NVRTC is installed")
    for major in (12, 13, 12):
        compiler = compilers.cuda_compiler(f"nvrtc{major}")
        assert f"Cuda compilation tools, release {major}.".encode() in compiler.build(GATHER, "compute_80")
        with pytest.raises(qgen.Error, match=r'(?s)NVRTC_ERROR_COMPILATION.*"missing" is undefined'):
            compiler.compile("__global__ void f() { missing(); }", "sm_80")


def test_a_driver_that_is_too_old_is_refused(monkeypatch):
    monkeypatch.setattr("qgen.runtime.cuda.device.driver_release", lambda: (12, 2))
    with pytest.raises(qgen.Error, match=r"driver is for CUDA 12\.2, and qgen needs CUDA 12\.3 \(driver 545\)"):
        open_device("cuda")
