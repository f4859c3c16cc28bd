"""Compiles shaders to SPIR-V with Slang, which the package slangpy brings. That needs no device."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_size_t, c_void_p
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from queue import Empty, SimpleQueue

from qgen.codegen.errors import Error
from qgen.codegen.targets.vulkan.shaders import Shader
from qgen.codegen.targets.vulkan.source import whole_source
from qgen.runtime.cache import cached
from qgen.runtime.vulkan.spirv import without_contraction

MISSING_EXTRA = "Vulkan needs the extra [vulkan]: pip install 'qgen-kernels[vulkan]'"
FLAGS = ("-target", "spirv", "-profile", "spirv_1_6", "-O1")
_SLANG_SOURCE, _COMPUTE_STAGE = 1, 6
_RELEASE, _POINTER, _SIZE = 2, 3, 4  # the methods of a blob, which is a COM object
_idle_sessions: SimpleQueue[c_void_p] = SimpleQueue()  # each serves one thread at a time


@cache
def _package() -> tuple[str, Path]:
    try:
        package = distribution("slangpy")
    except PackageNotFoundError:
        raise Error(MISSING_EXTRA) from None
    return package.version, Path(str(package.locate_file("slangpy")))


def compiler_name() -> str:
    return f"Slang from slangpy {_package()[0]}"


def build(shader: Shader, *, compact: bool = False) -> bytes:
    """From the disk cache if it is there."""
    source = whole_source(shader, compact=compact)
    return without_contraction(cached([compiler_name(), *FLAGS, source], lambda: _compile(source)))


@cache
def _library() -> ctypes.CDLL:
    """Slang's C entry points, since slangpy's own interface compiles only for a device."""
    library = ctypes.CDLL(str(next(_package()[1].glob("*slang-compiler*"))))
    library.spCreateSession.restype = library.spCreateCompileRequest.restype = c_void_p
    library.spGetDiagnosticOutput.restype = c_char_p
    return library


def _compile(source: str) -> bytes:
    slang = _library()
    try:
        session = _idle_sessions.get_nowait()
    except Empty:
        session = c_void_p(slang.spCreateSession(None))
    request, blob = c_void_p(slang.spCreateCompileRequest(session)), POINTER(POINTER(c_void_p))()
    try:
        slang.spProcessCommandLineArguments(request, (c_char_p * len(FLAGS))(*map(str.encode, FLAGS)), len(FLAGS))
        unit = slang.spAddTranslationUnit(request, _SLANG_SOURCE, b"shader")
        slang.spAddTranslationUnitSourceString(request, unit, b"shader.slang", source.encode())
        slang.spAddEntryPoint(request, unit, b"main", _COMPUTE_STAGE)
        if slang.spCompile(request) < 0 or slang.spGetTargetCodeBlob(request, 0, byref(blob)) < 0:
            raise Error(f"Slang failed:\n{slang.spGetDiagnosticOutput(request).decode(errors='replace')}")

        def call(method: int) -> int:
            return int(CFUNCTYPE(c_size_t, c_void_p)(blob[0][method])(blob))

        code = ctypes.string_at(call(_POINTER), call(_SIZE))
        call(_RELEASE)
        return code
    finally:
        slang.spDestroyCompileRequest(request)
        _idle_sessions.put(session)
