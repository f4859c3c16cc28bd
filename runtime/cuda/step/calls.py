"""A pass is a stream of calls. The same stream is compiled ahead, launched, captured in a graph, or tuned."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from qgen.codegen.targets.cuda.kernels import Kernel
from qgen.runtime.cuda.backend import CudaBackend
from qgen.runtime.cuda.plan.launches import Launch
from qgen.runtime.launcher import Launcher
from qgen.runtime.problem import Plan, Problem
from qgen.runtime.signatures import Signature


class Product(NamedTuple):
    signature: Signature
    members: tuple[tuple[str, float], ...]  # of the struct, beside those of the plan
    matrices: list[Any]
    gate: Any
    pointers: list[int]


class Other(NamedTuple):
    launch: Launch
    arguments: Any


Call = Product | Other
Planner = Callable[[Problem], Plan]


def kernels_of(calls: Iterable[Call], planner: Planner) -> list[Kernel]:
    launches = [
        launch
        for call in calls
        for launch in (planner(call.signature.checked()[0]).launches if isinstance(call, Product) else [call.launch])
    ]
    return list(dict.fromkeys(launch.kernel for launch in launches))


class Runner:
    """Launches calls, and remembers what it has worked out for them."""

    def __init__(self, device: CudaBackend, planner: Planner | None = None) -> None:
        self.device, self._plan = device, lru_cache(maxsize=1024)(planner or device.plan)
        self._launcher = lru_cache(maxsize=1024)(self._new_launcher)

    def prepare(self, calls: Iterable[Call]) -> int:
        """Compiles the calls' kernels side by side. Returns the bytes of scratch memory that they need."""
        calls = list(calls)
        self.device.load_kernels(kernels_of(calls, self._plan))
        products = [call for call in calls if isinstance(call, Product)]
        return max((self._launcher(call.signature, call.members).scratch_bytes for call in products), default=0)

    def run(self, calls: Iterable[Call], scratch: int, stream: int) -> None:
        for call in calls:
            if isinstance(call, Product):
                self._launcher(call.signature, call.members).run(
                    call.matrices, call.gate, call.pointers, scratch, stream
                )
            else:
                self.device.launch(self.device.bind_launches(call.launch), call.arguments, stream)

    def _new_launcher(self, signature: Signature, members: tuple[tuple[str, float], ...]) -> Launcher:
        problem, layouts = signature.checked()
        return Launcher(self.device, self._plan(problem), layouts, (), **dict(members))
