"""A device's memory. Drivers allocate slowly and only so often, so small buffers are cut from larger blocks."""

from bisect import bisect_left, bisect_right, insort
from dataclasses import dataclass, field
from typing import Any

import vulkan as vk

from qgen.codegen.errors import Error
from qgen.runtime.problem import round_up
from qgen.runtime.vulkan.adapters import Adapter

ALIGNMENT = 256
_BLOCK_BYTES = 64 << 20
_USAGE = (
    vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
    | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
)
_ON_HOST = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT


@dataclass(eq=False)
class Block:
    """One allocation of the driver's, with a buffer over all of it."""

    buffer: Any
    memory: Any
    address: int
    size: int
    gaps: list[tuple[int, int]] = field(default_factory=list)  # the free ranges of addresses, in order

    @property
    def is_unused(self) -> bool:
        return self.gaps == [(self.address, self.address + self.size)]


class Memory:
    """Commands run in order, so a range can be given out again as soon as it is freed."""

    def __init__(self, adapter: Adapter, device: Any) -> None:
        self._adapter, self._device = adapter, device
        self._kinds = vk.vkGetPhysicalDeviceMemoryProperties(adapter.handle)
        self._blocks: list[Block] = []  # by their addresses

    def take(self, size: int) -> int:
        size = round_up(max(size, 1), ALIGNMENT)
        for block in self._blocks:
            for index, (start, end) in enumerate(block.gaps):
                # A small buffer must not keep a large one's block alive.
                if end - start >= size and (block.size == _BLOCK_BYTES or 2 * size > block.size):
                    block.gaps[index : index + 1] = [(start + size, end)] * (start + size < end)
                    return start
        block = self.new_block(size if size > _BLOCK_BYTES // 2 else _BLOCK_BYTES)
        block.gaps = [(block.address + size, block.address + block.size)] * (size < block.size)
        insort(self._blocks, block, key=lambda block: block.address)
        return block.address

    def give_back(self, address: int, size: int) -> None:
        gaps, start, end = self.block_of(address).gaps, address, address + round_up(max(size, 1), ALIGNMENT)
        index = bisect_left(gaps, (start, end))
        if index < len(gaps) and gaps[index][0] == end:
            end = gaps.pop(index)[1]
        if index and gaps[index - 1][1] == start:
            start, index = gaps.pop(index - 1)[0], index - 1
        gaps.insert(index, (start, end))

    def block_of(self, address: int) -> Block:
        return self._blocks[bisect_right(self._blocks, address, key=lambda block: block.address) - 1]

    def owns(self, address: int) -> bool:
        return any(0 <= address - block.address < block.size for block in self._blocks)

    def trim(self, spare_bytes: int) -> None:
        """Returns unused blocks to the driver, but for so many bytes. No command may be waiting or running."""
        for block in sorted((block for block in self._blocks if block.is_unused), key=lambda block: block.size):
            if (spare_bytes := spare_bytes - block.size) < 0:
                self._blocks.remove(block)
                vk.vkDestroyBuffer(self._device, block.buffer, None)
                vk.vkFreeMemory(self._device, block.memory, None)

    def new_block(self, size: int, *, on_host: bool = False) -> Block:
        """Raises a MemoryError if the device is full."""
        device, most = self._device, self._adapter.largest_allocation
        if size > most:
            raise Error(f"{self._adapter.gpu.name} holds at most {most} bytes in one buffer, and this needs {size}")
        buffer = vk.vkCreateBuffer(device, vk.VkBufferCreateInfo(size=size, usage=_USAGE), None)
        needs = vk.vkGetBufferMemoryRequirements(device, buffer)
        addressed = vk.VkMemoryAllocateFlagsInfo(flags=vk.lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        kind = self._kind(needs.memoryTypeBits, on_host)
        try:
            request = vk.VkMemoryAllocateInfo(pNext=addressed, allocationSize=needs.size, memoryTypeIndex=kind)
            memory = vk.vkAllocateMemory(device, request, None)
        except (vk.VkErrorOutOfDeviceMemory, vk.VkErrorOutOfHostMemory):
            vk.vkDestroyBuffer(device, buffer, None)
            raise MemoryError from None
        vk.vkBindBufferMemory(device, buffer, memory, 0)
        question = vk.VkBufferDeviceAddressInfo(buffer=buffer)
        return Block(buffer, memory, int(vk.lib.vkGetBufferDeviceAddress(device, vk.ffi.addressof(question))), size)

    def _kind(self, allowed: int, on_host: bool) -> int:
        """A driver lists its faster kinds first. The host reads cached memory far faster than any other."""
        wishes = [_ON_HOST | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT, _ON_HOST]
        return next(
            index
            for wish in (wishes if on_host else [vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT])
            for index in range(self._kinds.memoryTypeCount)
            if allowed >> index & 1 and not wish & ~self._kinds.memoryTypes[index].propertyFlags
        )
