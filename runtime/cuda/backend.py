"""What a GPU and the emulator share: they plan alike, and run the same kernels."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from ctypes import Structure
from typing import Any

from qgen.codegen.format import Format
from qgen.codegen.lowering.tile import TILE_ROWS
from qgen.codegen.targets.cuda import kernels
from qgen.codegen.targets.cuda.kernels import Kernel
from qgen.codegen.targets.cuda.target import CUDA
from qgen.runtime.cuda.compilers import Compiler
from qgen.runtime.cuda.gpus import Gpu
from qgen.runtime.cuda.plan.dense import dense_launch
from qgen.runtime.cuda.plan.launches import Launch
from qgen.runtime.cuda.plan.look_up import look_up_plan
from qgen.runtime.cuda.plan.mmvq import MMVQ_TOKENS
from qgen.runtime.cuda.plan.rules import plan_for
from qgen.runtime.cuda.plan.table import Variant
from qgen.runtime.cuda.plan.tune import tuner
from qgen.runtime.device import Buffer, Device, load_new
from qgen.runtime.problem import Plan, Problem, divide_up
from qgen.runtime.tuning.search import Tuner

Bound = list[tuple[Any, Launch]]  # loaded kernels, and how to launch them


class CudaBackend(Device):
    target = CUDA
    small_batch = MMVQ_TOKENS

    def __init__(self, name: str, gpu: Gpu, compiler: Compiler) -> None:
        self.name, self.gpu, self.compiler = name, gpu, compiler
        self._functions: dict[Kernel, Any] = {}

    def __repr__(self) -> str:
        return f"{self.name} ({self.gpu.name})" if self.name != self.gpu.name else self.name

    @property
    def description(self) -> str:
        return f"{self}, with the kernels for {self.gpu.arch} compiled by {self.compiler.title}"

    def plan(self, problem: Problem) -> Plan:
        return plan_for(self.gpu, problem)

    def plan_look_up(self, problem: Problem) -> Plan:
        return look_up_plan(problem)

    def compile(self, plans: Iterable[Plan]) -> None:
        self.load_kernels(launch.kernel for plan in plans for launch in plan.launches)

    def bind(self, plan: Plan) -> Bound:
        return self.bind_launches(*plan.launches)

    def gather(self, arguments: Structure, stream: int) -> None:
        self.launch(self.bind_launches(Launch(kernels.GATHER, grid=divide_up(arguments.count, 256))), arguments, stream)

    def repack(self, arguments: Structure, *, to_tiles: bool) -> None:
        grid = divide_up(arguments.rows, TILE_ROWS) * arguments.periods
        self.launch(self.bind_launches(Launch(kernels.TO_TILES if to_tiles else kernels.TO_ROWS, grid)), arguments, 0)

    def find_gains(self, format: Format, arguments: Structure) -> None:
        launch = Launch(kernels.row_gains(format), grid=divide_up(arguments.rows, 2 * TILE_ROWS), threads=64)
        self.launch(self.bind_launches(launch), arguments, 0)

    def choose_experts(self, arguments: Any, stream: int) -> None:
        self.launch(self.bind_launches(dense_launch(self.gpu, arguments)), arguments, stream)

    def tuner(self) -> Tuner[Variant]:
        return tuner(self.gpu)

    def read_only(self, arguments: Structure, stream: int) -> None:
        launch = Launch(kernels.READ_ONLY, grid=2 * self.gpu.multiprocessors, threads=512)
        self.launch(self.bind_launches(launch), arguments, stream)

    def bind_launches(self, *launches: Launch) -> Bound:
        self.load_kernels(launch.kernel for launch in launches)
        return [(self._functions[launch.kernel], launch) for launch in launches]

    def load_kernels(self, wanted: Iterable[Kernel]) -> None:
        load_new(wanted, self._functions, self._add)

    def _add(self, kernel: Kernel) -> None:
        binary = self.compiler.build(kernel, self.gpu.arch)
        with self:
            self._functions.setdefault(kernel, self._load(binary, kernel.symbol))

    # ---- For the fused step

    @abstractmethod
    def allocate_on_host(self, size: int) -> Buffer:
        """Memory that kernels can write and the host can read, at one address."""

    @abstractmethod
    def copy_rows(self, target: int, target_pitch: int, source: int, row_bytes: int, rows: int, stream: int) -> None:
        """From rows that lie side by side to rows that lie further apart."""

    @abstractmethod
    def recorded(self, record: Callable[[int], None], on: int | None = None) -> Callable[[int], None]:
        """A function that launches again, on any stream and at little cost, what `record` launches.

        That is given the stream `on`, or else a new one.
        """

    @abstractmethod
    def mark(self, stream: int) -> Callable[[], None]:
        """A function that waits for the work that the stream has now."""

    @abstractmethod
    def _load(self, binary: bytes, name: str) -> Any: ...
