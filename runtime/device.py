"""The interface of a back end. A device is an instance of one: a GPU, or something that stands in for it."""

import os
from abc import abstractmethod
from collections.abc import Callable, Container, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from ctypes import Structure
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.codegen.language.expressions import Array
from qgen.codegen.targets.target import Target
from qgen.runtime.problem import Plan, Problem

if TYPE_CHECKING:
    from qgen.runtime.tuning.search import Tuner

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
Code = TypeVar("Code")  # a kernel or a shader


def load_new(wanted: Iterable[Code], loaded: Container[Code], load: Callable[[Code], None]) -> None:
    """Calls `load` once for each that is new, side by side."""
    if new := [code for code in dict.fromkeys(wanted) if code not in loaded]:
        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(load, new))


@dataclass(eq=False)
class Buffer:
    """Device memory. It is freed when this object is dropped."""

    pointer: int
    size: int
    owner: object = None  # another library's array, if that holds the memory


class Device(AbstractContextManager[Any]):
    """Use it as a context manager round any call. Streams are plain handles, and 0 is the default one.

    The structs that it is given are those of codegen/arguments.py.
    """

    name: str  # as users spell it
    target: Target
    ordinal: int | None = None  # the number by which CUDA's array libraries know it
    is_emulated = False  # so slow that checks take fewer rows
    small_batch: int  # a token has the same bits in any batch of up to so many
    keeps_subnormals = True  # or else it may take a float32 below 2^-126 for zero

    @property
    @abstractmethod
    def description(self) -> str:
        """The hardware, and what compiles for it."""

    def is_current(self) -> bool:
        """Whether calls can be made without entering it."""
        return True

    def adopt_thread(self) -> None:
        """Becomes this thread's current device for good, if the thread has none."""

    # ---- Memory

    @abstractmethod
    def allocate(self, size: int) -> Buffer: ...

    def allocating(self) -> AbstractContextManager[None]:
        """Lets another library allocate memory in this thread, even while launches are being recorded."""
        return nullcontext()

    @abstractmethod
    def take_scratch(self, size: int, stream: int) -> int:
        """Memory for the kernels that are launched on `stream` until it is released."""

    @abstractmethod
    def release_scratch(self, pointer: int, stream: int) -> None: ...

    @abstractmethod
    def owns(self, pointer: int) -> bool: ...

    @abstractmethod
    def upload(self, pointer: int, array: Array, stream: int = 0) -> None:
        """`array` is contiguous, and may be changed once this returns."""

    @abstractmethod
    def download(self, pointer: int, array: Array) -> None:
        """Fills the contiguous `array`, after the default stream's work."""

    @abstractmethod
    def copy(self, target: int, source: int, size: int, stream: int = 0) -> None: ...

    @abstractmethod
    def fill(self, pointer: int, byte: int, size: int, stream: int = 0) -> None: ...

    def gather(self, arguments: Structure, stream: int) -> None:
        """Makes a contiguous copy of an array with any strides. NumPy's arrays are copied on the host instead."""
        raise Error(f"{self.name} takes NumPy arrays only")

    @abstractmethod
    def synchronize(self, stream: int = 0) -> None: ...

    def to_device(self, array: Array) -> Buffer:
        buffer = self.allocate(array.nbytes)
        self.upload(buffer.pointer, np.ascontiguousarray(array))
        return buffer

    # ---- Loading weights

    @abstractmethod
    def repack(self, arguments: Structure, *, to_tiles: bool) -> None:
        """Turns packed rows into tiles, or back."""

    @abstractmethod
    def find_gains(self, format: Format, arguments: Structure) -> None:
        """Completes the row scales of a Product's weights."""

    # ---- Products

    @abstractmethod
    def plan(self, problem: Problem) -> Plan: ...

    @abstractmethod
    def plan_look_up(self, problem: Problem) -> Plan:
        """The plan that decodes a row for each token."""

    @abstractmethod
    def compile(self, plans: Iterable[Plan]) -> None:
        """Does for many plans, side by side, the slow part of `bind`."""

    @abstractmethod
    def bind(self, plan: Plan) -> Any:
        """The plan's launches with their kernels loaded, for `launch`."""

    @abstractmethod
    def launch(self, bound: Any, arguments: Any, stream: int) -> None:
        """`arguments` is a struct, or an array of a Product for each segment."""

    def launching(self, bound: Any, arguments: Any, stream: int) -> Callable[[], None]:
        """A function that launches with what `arguments` holds at that time. The caller keeps `arguments` alive."""
        return partial(self.launch, bound, arguments, stream)

    def choose_experts(self, arguments: Any, stream: int) -> None:
        """Runs a Dense of codegen/step_arguments.py."""
        raise Error(f"choose_experts runs on CUDA, and not on {self.name}")

    # ---- Timing

    def microseconds(self, record: Callable[[int], None], check: Callable[[], None], rounds: int) -> float:
        """The time of what `record` launches on the stream that it is given. `check` is called after a first run."""
        raise Error("only a GPU can be timed")

    @abstractmethod
    def tuner(self) -> "Tuner[Any]": ...

    @abstractmethod
    def read_only(self, arguments: Structure, stream: int) -> None:
        """Reads a Span as fast as the device can."""
