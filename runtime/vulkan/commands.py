"""A device's queue. Commands are gathered until the host needs a result, and each one waits for those before it."""

import ctypes
from itertools import product
from typing import Any

import numpy as np
import vulkan as vk
from vulkan import ffi, lib

from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.codegen.targets.vulkan.shaders import DISPATCH
from qgen.runtime.problem import round_up
from qgen.runtime.vulkan.memory import ALIGNMENT, Block, Memory
from qgen.runtime.vulkan.pipelines import ARGUMENT_BYTES, Pipelines

_STAGING_BYTES, _ALL_ARGUMENT_BYTES = 16 << 20, 1 << 20
_MOST_WORKGROUPS = 65535  # along one axis of a dispatch
_COMPUTE, _TRANSFER = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_HOST = vk.VK_PIPELINE_STAGE_HOST_BIT
_WRITES = {_COMPUTE: vk.VK_ACCESS_SHADER_WRITE_BIT, _TRANSFER: vk.VK_ACCESS_TRANSFER_WRITE_BIT}
_WRITES[_COMPUTE | _TRANSFER] = sum(_WRITES.values())
_READS = {_COMPUTE: vk.VK_ACCESS_SHADER_READ_BIT, _TRANSFER: vk.VK_ACCESS_TRANSFER_READ_BIT}
_READS |= {
    _HOST: vk.VK_ACCESS_HOST_READ_BIT,
    _COMPUTE | _TRANSFER: sum(_READS.values()) | vk.VK_ACCESS_UNIFORM_READ_BIT,
}
_BARRIERS = {
    (before, after): vk.VkMemoryBarrier(srcAccessMask=writes, dstAccessMask=reads | _WRITES.get(after, 0))
    for (before, writes), (after, reads) in product(_WRITES.items(), _READS.items())
}


class Commands:
    """One thread at a time may use it. It calls `lib` itself, since the package's wrappers take 10 us each.

    Data passes through a staging buffer in the host's memory. So do the shaders' structs, which are all copied to the
    device by a command buffer of their own, ahead of the work.
    """

    def __init__(self, device: Any, family: int, memory: Memory, pipelines: Pipelines) -> None:
        self._device, self._memory, self._layout = device, memory, pipelines.layout
        self._queue = vk.vkGetDeviceQueue(device, family, 0)
        self._pool = vk.vkCreateCommandPool(device, vk.VkCommandPoolCreateInfo(queueFamilyIndex=family), None)
        request = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=2)
        self._prologue, self._work = self._buffers = vk.vkAllocateCommandBuffers(device, request)
        self._submission = vk.VkSubmitInfo(commandBufferCount=2, pCommandBuffers=self._buffers)
        self._beginning = vk.VkCommandBufferBeginInfo(flags=vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)
        self._staging, self._staged = self._mapped(_STAGING_BYTES)
        self._host_arguments, self._written_arguments = self._mapped(_ALL_ARGUMENT_BYTES)
        self._arguments = memory.new_block(_ALL_ARGUMENT_BYTES)
        self._sets = pipelines.descriptor_sets(self._arguments.buffer)
        self.discard()

    def _mapped(self, size: int) -> tuple[Block, Array]:
        block = self._memory.new_block(size, on_host=True)
        return block, np.frombuffer(vk.vkMapMemory(self._device, block.memory, 0, size, 0), np.uint8)

    def discard(self) -> None:
        """Forgets what has been gathered, and begins anew."""
        self._staged_bytes = self._argument_bytes = self._stage = 0  # the last is that of the latest command
        _check(lib.vkResetCommandPool(self._device, self._pool, 0))
        _check(lib.vkBeginCommandBuffer(self._work, ffi.addressof(self._beginning)))

    # ---- Gathering

    def upload(self, address: int, data: Array) -> None:
        for first in range(0, len(data), _STAGING_BYTES):
            part = data[first : first + _STAGING_BYTES]
            at = self._stage_bytes(len(part))
            self._staged[at : at + len(part)] = part
            self._copy(self._place(address + first), (self._staging, at), len(part))

    def download(self, address: int, data: Array) -> None:
        for first in range(0, len(data), _STAGING_BYTES):
            part = data[first : first + _STAGING_BYTES]
            at = self._stage_bytes(len(part))
            self._copy((self._staging, at), self._place(address + first), len(part))
            self.finish()
            part[...] = self._staged[at : at + len(part)]

    def copy(self, target: int, source: int, size: int) -> None:
        self._copy(self._place(target), self._place(source), size)

    def dispatch(self, pipeline: Any, grid: tuple[int, int, int], arguments: Any, table: int, waits: bool) -> None:
        """If it does not wait, it may run beside the dispatch before it."""
        if self._argument_bytes == _ALL_ARGUMENT_BYTES:
            self.finish()
        at, work, point = self._argument_bytes, self._work, vk.VK_PIPELINE_BIND_POINT_COMPUTE
        self._argument_bytes += ARGUMENT_BYTES
        self._written_arguments.data[at : at + ctypes.sizeof(arguments)] = bytes(arguments)
        if waits or self._stage != _COMPUTE:
            self._enter(_COMPUTE)
        lib.vkCmdBindPipeline(work, point, pipeline)
        lib.vkCmdBindDescriptorSets(work, point, self._layout, 0, 1, self._sets, 1, [at])
        for x, y in product(range(0, grid[0], _MOST_WORKGROUPS), range(0, grid[1], _MOST_WORKGROUPS)):
            constants = bytes(DISPATCH(table=table, first_x=x, first_y=y))
            lib.vkCmdPushConstants(work, self._layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, len(constants), constants)
            lib.vkCmdDispatch(work, min(grid[0] - x, _MOST_WORKGROUPS), min(grid[1] - y, _MOST_WORKGROUPS), grid[2])

    def _stage_bytes(self, size: int) -> int:
        if self._staged_bytes + size > _STAGING_BYTES:
            self.finish()
        at, self._staged_bytes = self._staged_bytes, round_up(self._staged_bytes + size, ALIGNMENT)
        return at

    def _place(self, address: int) -> tuple[Block, int]:
        block = self._memory.block_of(address)
        return block, address - block.address

    def _copy(self, target: tuple[Block, int], source: tuple[Block, int], size: int) -> None:
        self._enter(_TRANSFER)
        lib.vkCmdCopyBuffer(self._work, source[0].buffer, target[0].buffer, 1, [(source[1], target[1], size)])

    def _enter(self, stage: int) -> None:
        if self._stage:
            _barrier(self._work, self._stage, stage)
        self._stage = stage

    # ---- Running

    def finish(self) -> None:
        """Runs what has been gathered, and waits for it."""
        if self._stage:
            try:
                self.seal()
                self.run()
            finally:
                self.discard()

    def seal(self) -> None:
        """Ends the gathering, so that `run` can be called. `discard` begins it anew."""
        self._enter(_HOST)
        _check(lib.vkEndCommandBuffer(self._work))
        _check(lib.vkBeginCommandBuffer(self._prologue, ffi.addressof(self._beginning)))
        if size := self._argument_bytes:
            _barrier(self._prologue, _COMPUTE | _TRANSFER, _TRANSFER)
            lib.vkCmdCopyBuffer(self._prologue, self._host_arguments.buffer, self._arguments.buffer, 1, [(0, 0, size)])
        _barrier(self._prologue, _COMPUTE | _TRANSFER, _COMPUTE | _TRANSFER)
        _check(lib.vkEndCommandBuffer(self._prologue))

    def run(self, times: int = 1) -> None:
        try:
            for _ in range(times):
                _check(lib.vkQueueSubmit(self._queue, 1, ffi.addressof(self._submission), ffi.NULL))
        finally:
            _check(lib.vkQueueWaitIdle(self._queue))


def _barrier(buffer: Any, before: int, after: int) -> None:
    barrier = ffi.addressof(_BARRIERS[before, after])
    lib.vkCmdPipelineBarrier(buffer, before, after, 0, 1, barrier, 0, ffi.NULL, 0, ffi.NULL)


def _check(status: int) -> None:
    if status != vk.VK_SUCCESS:
        raise Error(f"the Vulkan driver failed: {vk.exception_codes.get(status, vk.VkError).__name__} ({status})")
