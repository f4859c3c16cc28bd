"""A Vulkan device as a back end. It has one queue, and so ignores streams."""

import math
import statistics
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from ctypes import Array as CArray
from ctypes import Structure
from dataclasses import replace
from typing import Any

import numpy as np
import vulkan as vk

from qgen.codegen.arguments import SPAN
from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.spec import Spec
from qgen.codegen.lowering.tile import TILE_ROWS
from qgen.codegen.targets.vulkan import shaders
from qgen.codegen.targets.vulkan.shaders import Shader
from qgen.codegen.targets.vulkan.source import decoder_files
from qgen.codegen.targets.vulkan.target import VULKAN
from qgen.runtime.device import Buffer, Device, load_new
from qgen.runtime.problem import Plan, Problem, divide_up
from qgen.runtime.tuning.search import Tuner
from qgen.runtime.vulkan import compiler, fragments
from qgen.runtime.vulkan.adapters import MATRIX_EXTENSION, Adapter
from qgen.runtime.vulkan.commands import Commands
from qgen.runtime.vulkan.gpus import Gpu
from qgen.runtime.vulkan.memory import Memory
from qgen.runtime.vulkan.pipelines import Pipelines
from qgen.runtime.vulkan.plan.dispatches import Dispatch, look_up_plan
from qgen.runtime.vulkan.plan.rules import plan_for
from qgen.runtime.vulkan.plan.tune import tuner
from qgen.runtime.vulkan.plan.variants import MMVQ_TOKENS, Variant

Bound = list[tuple[Any, int, Dispatch]]  # each dispatch with its pipeline and the address of its format's tables
_SPARE_BYTES = 256 << 20  # of unused memory that is kept for later calls
_RUNS_A_ROUND = 6
_IDLE_SECONDS, _WAKING_SECONDS = 0.2, 0.3  # a GPU that has been idle takes a while to raise its clocks


class VulkanDevice(Device):
    target = VULKAN
    small_batch, keeps_subnormals = MMVQ_TOKENS, False

    def __init__(self, name: str, adapter: Adapter, arch: str | None) -> None:
        self.name, self.is_emulated, self._adapter = name, adapter.is_cpu, adapter
        handle, family = _logical_device(adapter)
        self._memory, self._pipelines = Memory(adapter, handle), Pipelines(adapter, handle)
        self._commands, self._lock = Commands(handle, family, self._memory, self._pipelines), threading.RLock()
        self._dropped: deque[tuple[int, int]] = deque()  # the collector may run at any time, so it only notes them
        self._scratch: dict[int, Buffer] = {}
        self._loaded: dict[Shader, Any] = {}
        self._tables: dict[Spec, Buffer] = {}
        self._timed_at = -math.inf
        self.gpu = self._with_matrices_tried(adapter.gpu).limited_to(arch)

    def __repr__(self) -> str:
        return f"{self.name} ({self.gpu.name})"

    def __exit__(self, *_: object) -> None:
        pass

    @property
    def description(self) -> str:
        code = f"the shaders for {self.gpu.arch} and subgroups of {self.gpu.subgroup}"
        return f"{self}, driver {self._adapter.driver}, with {code} compiled by {compiler.compiler_name()}"

    def _with_matrices_tried(self, gpu: Gpu) -> Gpu:
        """Loads a cooperative matrix, to learn which threads hold its elements."""
        if not gpu.matrix:
            return gpu
        count = gpu.matrix.m * gpu.matrix.k
        places = np.full((count, gpu.subgroup), -1, np.float32)
        matrix, found = self.to_device(np.arange(count, dtype=np.float16)), self.to_device(places)
        shader = shaders.fragments(gpu.matrix, gpu.subgroup)
        self._run(Dispatch(shader, 1), SPAN(begin=matrix.pointer, sink=found.pointer))
        self.download(found.pointer, places)
        places = places[places[:, 0] >= 0]
        if not np.array_equal(np.unique(places), np.arange(count)):
            cause = f"the driver of {gpu.name} loads cooperative matrices wrongly"
            warnings.warn(f"{cause}, so many tokens are multiplied on dot products, which is slower", stacklevel=1)
            return replace(gpu, matrix=None)
        is_like_a_tile = (gpu.matrix, gpu.subgroup) == (fragments.SHAPE, fragments.SUBGROUP)
        return replace(gpu, fragments=fragments.Fragments.of(places)) if is_like_a_tile else gpu

    # ---- Memory

    def allocate(self, size: int) -> Buffer:
        with self._lock:
            self._reclaim()
            try:
                address = self._memory.take(size)
            except MemoryError:
                self._commands.finish()
                self._memory.trim(0)
                try:
                    address = self._memory.take(size)
                except MemoryError:
                    raise Error(f"{self} is out of memory: it has no room for {size} bytes") from None
        buffer = Buffer(address, size)
        weakref.finalize(buffer, self._dropped.append, (address, size))
        return buffer

    def _reclaim(self) -> None:
        while self._dropped:
            self._memory.give_back(*self._dropped.popleft())

    def take_scratch(self, size: int, stream: int) -> int:
        buffer = self.allocate(size)
        self._scratch[buffer.pointer] = buffer
        return buffer.pointer

    def release_scratch(self, pointer: int, stream: int) -> None:
        del self._scratch[pointer]

    def owns(self, pointer: int) -> bool:
        with self._lock:
            return self._memory.owns(pointer)

    def upload(self, pointer: int, array: Array, stream: int = 0) -> None:
        with self._lock:
            self._commands.upload(pointer, array.reshape(-1).view(np.uint8))

    def download(self, pointer: int, array: Array) -> None:
        with self._lock:
            self._commands.download(pointer, array.reshape(-1).view(np.uint8))
            self.synchronize()

    def copy(self, target: int, source: int, size: int, stream: int = 0) -> None:
        with self._lock:
            self._commands.copy(target, source, size)

    def fill(self, pointer: int, byte: int, size: int, stream: int = 0) -> None:
        self.upload(pointer, np.full(size, byte, np.uint8))

    def synchronize(self, stream: int = 0) -> None:
        with self._lock:
            self._commands.finish()
            self._reclaim()
            self._memory.trim(_SPARE_BYTES)

    # ---- Loading weights

    def repack(self, arguments: Structure, *, to_tiles: bool) -> None:
        shader = shaders.TO_TILES if to_tiles else shaders.TO_ROWS
        self._run(Dispatch(shader, arguments.periods, divide_up(arguments.rows, TILE_ROWS)), arguments)

    def find_gains(self, format: Format, arguments: Structure) -> None:
        shader = shaders.row_gains(format)
        self._run(Dispatch(shader, divide_up(arguments.rows // TILE_ROWS * 32, shader.threads)), arguments)

    # ---- Products

    def plan(self, problem: Problem) -> Plan:
        return plan_for(self.gpu, problem)

    def plan_look_up(self, problem: Problem) -> Plan:
        return look_up_plan(problem)

    def compile(self, plans: Iterable[Plan]) -> None:
        self._load(dispatch.shader for plan in plans for dispatch in plan.launches)

    def bind(self, plan: Plan) -> Bound:
        return self._bound(*plan.launches)

    def launch(self, bound: Bound, arguments: Any, stream: int) -> None:
        with self._lock:
            for pipeline, table, (_, x, y, z, segment, waits) in bound:
                own = arguments[segment] if isinstance(arguments, CArray) else arguments
                self._commands.dispatch(pipeline, (x, y, z), own, table, waits)

    def _run(self, dispatch: Dispatch, arguments: Structure) -> None:
        self.launch(self._bound(dispatch), arguments, 0)

    def _bound(self, *dispatches: Dispatch) -> Bound:
        self._load(dispatch.shader for dispatch in dispatches)
        return [(self._loaded[one.shader], self._table_of(one.shader.format), one) for one in dispatches]

    def _table_of(self, spec: Spec | None) -> int:
        if not spec or not (tables := decoder_files(spec).tables):
            return 0
        with self._lock:
            if spec not in self._tables:
                buffer = self.to_device(np.frombuffer(tables, np.uint8))
                self.synchronize()  # an interrupt could otherwise drop the copy
                self._tables[spec] = buffer
            return self._tables[spec].pointer

    def _load(self, wanted: Iterable[Shader]) -> None:
        load_new(wanted, self._loaded, self._add)

    def _add(self, shader: Shader) -> None:
        code = compiler.build(shader, compact=self._adapter.is_cpu)
        try:
            self._loaded.setdefault(shader, self._pipelines.make(code))
        except vk.VkError as error:
            raise Error(f"the driver of {self._adapter.gpu.name} refuses the shader {shader.name}: {error!r}") from None

    # ---- Timing

    def microseconds(self, record: Callable[[int], None], check: Callable[[], None], rounds: int) -> float:
        """By the host's clock, round several submissions."""
        with self._lock:
            record(0)
            check()
            self.synchronize()
            try:
                record(0)
                self._commands.seal()
                start = time.perf_counter()
                self._timed_round()
                while start > self._timed_at + _IDLE_SECONDS and time.perf_counter() < start + _WAKING_SECONDS:
                    self._timed_round()
                return statistics.median(self._timed_round() for _ in range(rounds))
            finally:
                self._timed_at = time.perf_counter()
                self._commands.discard()

    def _timed_round(self) -> float:
        start = time.perf_counter()
        self._commands.run(_RUNS_A_ROUND)
        return (time.perf_counter() - start) * 1e6 / _RUNS_A_ROUND

    def tuner(self) -> Tuner[Variant]:
        return tuner(self.gpu)

    def read_only(self, arguments: Structure, stream: int) -> None:
        shader = shaders.READ_ONLY
        each = 16 * dict(shader.constants)["pieces"] * shader.threads
        self._run(Dispatch(shader, divide_up(arguments.bytes, each)), arguments)


def _logical_device(adapter: Adapter) -> tuple[Any, int]:
    """With the family of its queue. One that cannot draw is preferred, since the display does not wait behind it."""
    flags = [family.queueFlags for family in vk.vkGetPhysicalDeviceQueueFamilyProperties(adapter.handle)]
    computing = [index for index, own in enumerate(flags) if own & vk.VK_QUEUE_COMPUTE_BIT]
    family = min(computing, key=lambda index: flags[index] & vk.VK_QUEUE_GRAPHICS_BIT)
    # A struct that is copied into another does not keep what it points to alive, so each needs a name.
    features = adapter.enabled_features()
    queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, queueCount=1, pQueuePriorities=[1.0])
    request = vk.VkDeviceCreateInfo(
        pNext=features[0],
        pQueueCreateInfos=[queue],
        ppEnabledExtensionNames=[MATRIX_EXTENSION] if adapter.gpu.matrix else None,
    )
    try:
        return vk.vkCreateDevice(adapter.handle, request, None), family
    except vk.VkError as error:
        raise Error(f"{adapter.gpu.name} cannot be opened: {error!r}") from None
