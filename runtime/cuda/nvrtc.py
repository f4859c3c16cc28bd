"""NVRTC, NVIDIA's compiler library, through ctypes.

cuda-bindings loads one NVRTC for the whole process, whatever the driver is. But code from CUDA 13's does not load on a
driver for CUDA 12, so qgen opens each major version by itself.
"""

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple

from qgen.codegen.errors import Error


class Wheel(NamedTuple):
    name: str
    folder: str  # of its libraries, within site-packages


WHEELS = {  # by CUDA's major version, the newest first
    13: Wheel("nvidia-cuda-nvrtc", "nvidia/cu13/lib"),
    12: Wheel("nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc/lib"),
}


class Library:
    def __init__(self, path: str) -> None:
        self.path, self._functions = path, ctypes.CDLL(path)
        self._functions.nvrtcGetErrorString.restype = c_char_p
        major, minor, count = c_int(), c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        self._call("nvrtcGetSupportedArchs", capabilities := (c_int * count.value)())
        self.release, self.capabilities = (major.value, minor.value), frozenset(capabilities)

    def compile(self, source: str, options: list[str], result: str) -> bytes:
        """`result` is "CUBIN" or "PTX"."""
        program, words = c_void_p(), (c_char_p * len(options))(*(option.encode() for option in options))
        self._call("nvrtcCreateProgram", byref(program), source.encode(), b"kernel.cu", 0, None, None)
        try:
            self._call("nvrtcCompileProgram", program, len(words), words)
            return self._fetch(program, result)
        except Error as error:
            log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise Error(f"{error}\n{log}") from None
        finally:
            self._call("nvrtcDestroyProgram", byref(program))

    def _fetch(self, program: c_void_p, what: str) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{what}Size", program, byref(size))
        self._call(f"nvrtcGet{what}", program, data := ctypes.create_string_buffer(size.value))
        return data.raw

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._functions, function)(*arguments):
            raise Error(f"NVRTC failed: {self._functions.nvrtcGetErrorString(status).decode()}")


@cache
def library(major: int) -> Library | None:
    """That of a wheel on Python's path, or else the one that the system's loader finds, as in conda or a toolkit."""
    name = f"libnvrtc.so.{major}"
    for folder in (Path(entry, WHEELS[major].folder) for entry in sys.path):
        if (folder / name).is_file():
            for builtins in folder.glob("libnvrtc-builtins.so.*"):  # NVRTC 12.8 does not look beside itself for it
                ctypes.CDLL(str(builtins.absolute()))
            return Library(str((folder / name).absolute()))
    try:
        return Library(name)
    except OSError:
        return None
