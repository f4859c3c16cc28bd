"""Source to machine code: PyCUDA or NVRTC for the GPU, g++ for the emulator."""

import importlib
import os
import re
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from qgen.codegen.errors import Error
from qgen.codegen.targets.cuda.kernels import Kernel
from qgen.codegen.targets.cuda.source import whole_source
from qgen.codegen.targets.templates import TEMPLATES
from qgen.runtime.cache import cached
from qgen.runtime.cuda import nvrtc
from qgen.runtime.cuda.gpus import Gpu
from qgen.runtime.cuda.releases import OLDEST_DRIVER, Release, dotted, driver_release

# Products and sums are fused only where the source says so: results must not depend on the compiler's mood.
CUDA_FLAGS = ("-std=c++17", "--fmad=false", "-w")
_OLDEST_COMPILER = (12, 4)  # the first with __maxnreg__


class Compiler(ABC):
    name: ClassVar[str]
    flags: ClassVar[tuple[str, ...]] = CUDA_FLAGS

    def build(self, kernel: Kernel, arch: str) -> bytes:
        """One kernel, from the disk cache if it is there."""
        emulated = isinstance(self, HostCompiler)
        source = whole_source(kernel, emulated=emulated)
        arch = "" if emulated else arch  # the emulator's architectures differ only in their plans
        return cached([self.name, self.version, arch, *self.flags, source], lambda: self.compile(source, arch))

    @property
    def title(self) -> str:
        return self.name

    @cached_property
    def version(self) -> str:
        return self._version()

    @abstractmethod
    def _version(self) -> str: ...

    @abstractmethod
    def compile(self, source: str, arch: str) -> bytes: ...


class PyCuda(Compiler):
    name = "pycuda"
    _OTHERWISE = "set QGEN_COMPILER=nvrtc to compile without it"

    def _version(self) -> str:
        return _run(["nvcc", "--version"], f"PyCUDA needs the CUDA toolkit's nvcc on the PATH; {self._OTHERWISE}")

    @cached_property
    def architectures(self) -> list[str]:
        """Those that nvcc knows, as in "sm_90"."""
        return _run(["nvcc", "--list-gpu-code"], "nvcc is not on the PATH").split()

    @property
    def release(self) -> Release:
        found = re.search(r"release ([0-9]+)\.([0-9]+)", self.version)
        return (int(found[1]), int(found[2])) if found else (0, 0)

    @cached_property
    def obstacle(self) -> str | None:
        """Why it cannot compile the kernels, if it cannot."""
        try:
            importlib.import_module("pycuda.compiler")
            importlib.import_module("pycuda.driver")
            release = self.release
        except ImportError as error:
            return f"PyCUDA cannot be imported ({error}); {self._OTHERWISE}"
        except Error as error:
            return str(error)
        if release < _OLDEST_COMPILER:
            return f"PyCUDA needs nvcc {dotted(_OLDEST_COMPILER)} or later on the PATH; {self._OTHERWISE}"
        return None

    def compile(self, source: str, arch: str) -> bytes:
        if self.obstacle:
            raise Error(self.obstacle)
        from pycuda import compiler, driver

        settings = {"arch": arch, "target": "ptx" if _is_ptx(arch) else "cubin", "no_extern_c": True}
        try:  # PyCUDA's own cache is not safe between processes
            return bytes(compiler.compile(source, options=[*self.flags], cache_dir=False, **settings))
        except driver.CompileError as error:
            raise Error(f"nvcc failed:\n{error.stderr or error}") from None


class Nvrtc(Compiler):
    name = "nvrtc"
    flags = (*CUDA_FLAGS, "-default-device")  # up to 13.0 at least, a generic lambda would be taken for host code

    def __init__(self, library: nvrtc.Library) -> None:
        self.library = library

    @property
    def title(self) -> str:
        return f"{self.name} {dotted(self.library.release)}"

    def _version(self) -> str:
        return str(list(self.library.release))

    def compile(self, source: str, arch: str) -> bytes:
        return self.library.compile(source, [*self.flags, f"-arch={arch}"], "PTX" if _is_ptx(arch) else "CUBIN")


class HostCompiler(Compiler):
    name = "g++"
    _COMMON_FLAGS = (
        *("-std=c++17", "-w", "-pipe", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-exceptions"),
        *("-fno-strict-aliasing", "-ffp-contract=off"),
    )
    # Optimizing a kernel would cost more time than it saves, since the slow instructions are in the emulator's library.
    # It is linked to nothing, and finds that library and the C libraries when it is loaded.
    flags = (*_COMMON_FLAGS, "-O0", "-nostdlib", "-lgcc")
    _LIBRARY_FLAGS = (*_COMMON_FLAGS, "-O3", "-fno-semantic-interposition", "-Wl,--no-as-needed")
    _MISSING = "the emulator needs g++ (version 11 or later) on the PATH"

    def _version(self) -> str:
        return _run(["g++", "--version"], self._MISSING)

    def compile(self, source: str, arch: str) -> bytes:
        return self._shared_object(source, *self.flags)

    def build_library(self) -> bytes:
        """The part of the emulator that all kernels share, from the disk cache if it is there."""
        folder = TEMPLATES / "cuda" / "emulator"
        texts = [path.read_text("utf-8") for path in sorted(folder.iterdir())]
        return cached(
            [self.name, self.version, *self._LIBRARY_FLAGS, *texts],
            lambda: self._shared_object('#include "library.h"', *self._LIBRARY_FLAGS, "-iquote", str(folder)),
        )

    def _shared_object(self, source: str, *flags: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "output.so")
            _run(["g++", "-x", "c++", "-", "-o", str(output), *flags], self._MISSING, source)
            return output.read_bytes()


_PYCUDA = PyCuda()
_NVRTC_MAJORS = {f"nvrtc{major}": major for major in sorted(nvrtc.WHEELS)}
CUDA_COMPILERS = ("pycuda", "nvrtc", *_NVRTC_MAJORS)


def cuda_compiler(name: str | None = None, gpus: Iterable[Gpu] = ()) -> Compiler:
    """The one named here or in QGEN_COMPILER; else PyCUDA where it can compile for these GPUs, and else NVRTC.

    "nvrtc" is the newest installed one that knows the GPUs, and whose code this machine's driver can load.
    """
    capabilities, driver = {gpu.capability for gpu in gpus}, driver_release()
    loadable = [major for major in nvrtc.WHEELS if not driver or major <= max(driver, OLDEST_DRIVER)[0]]
    if not (name := name or os.environ.get("QGEN_COMPILER")):
        is_fit = not _PYCUDA.obstacle and all(f"sm_{number}" in _PYCUDA.architectures for number in capabilities)
        name = "pycuda" if is_fit and (not driver or _PYCUDA.release[0] <= driver[0]) else "nvrtc"
    if name not in CUDA_COMPILERS:
        raise Error(f"unknown compiler {name!r}; there are {', '.join(CUDA_COMPILERS)}")
    return _PYCUDA if name == "pycuda" else _nvrtc(loadable if name == "nvrtc" else [_NVRTC_MAJORS[name]], capabilities)


def _nvrtc(majors: list[int], capabilities: set[int]) -> Nvrtc:
    """The first of these major versions that can compile for GPUs of these capabilities."""
    obstacles = []
    for major in majors:
        if not (library := nvrtc.library(major)):
            obstacles.append(f"NVRTC {major} is not installed")
        elif library.release < _OLDEST_COMPILER:
            obstacles.append(f"NVRTC {dotted(library.release)} is older than {dotted(_OLDEST_COMPILER)}")
        elif unknown := capabilities - library.capabilities:
            obstacles.append(f"NVRTC {dotted(library.release)} does not know sm_{max(unknown)}")
        else:
            return Nvrtc(library)
    advice = f"pip install --upgrade {nvrtc.WHEELS[majors[0]].name}"
    raise Error(f"no compiler fits this driver and GPU ({', and '.join(obstacles)}); run `{advice}`")


def _is_ptx(arch: str) -> bool:
    return arch.startswith("compute_")


def _run(command: list[str], if_missing: str, stdin: str = "") -> str:
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8", errors="replace")
    except FileNotFoundError:
        raise Error(if_missing) from None
    if done.returncode:
        raise Error(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout
