"""Opens the Vulkan device that a user names, or says what is missing."""

import threading
import warnings
from functools import cache
from typing import TYPE_CHECKING

from qgen.codegen.errors import Error
from qgen.runtime.vulkan.compiler import MISSING_EXTRA

if TYPE_CHECKING:
    from qgen.runtime.vulkan.adapters import Adapter
    from qgen.runtime.vulkan.device import VulkanDevice

_opening = threading.Lock()


def open_vulkan(number: int | None, arch: str | None) -> "VulkanDevice":
    """With no number, the first device that can run the shaders."""
    with _opening:
        return _opened(_first_usable() if number is None else number, arch)


@cache
def _first_usable() -> int:
    found = _adapters()
    reasons = [f"{adapter.gpu.name} lacks {', '.join(adapter.lacks)}" for adapter in found if adapter.lacks]
    number = next((number for number, adapter in enumerate(found) if not adapter.lacks), None)
    if number is None:
        raise Error(f"no Vulkan device can run the shaders: {'; '.join(reasons) or 'the driver offers none'}")
    if found[number].is_cpu:
        choice = f'"vulkan" is {found[number].gpu.name}, which runs on the CPU, slowly'
        cause = "; ".join(reasons) or "no GPU has a Vulkan driver"
        warnings.warn(f'{choice}: {cause}. Name it as "vulkan:{number}" to have it without this warning.', stacklevel=1)
    return number


@cache
def _opened(number: int, arch: str | None) -> "VulkanDevice":
    found = _adapters()
    if number >= len(found):
        names = ", ".join(f"vulkan:{n} ({adapter.gpu.name})" for n, adapter in enumerate(found))
        raise Error(f"there is no vulkan:{number}; this machine has {names or 'no Vulkan device'}")
    if lacks := found[number].lacks:
        raise Error(f"vulkan:{number} ({found[number].gpu.name}) cannot run the shaders: it lacks {', '.join(lacks)}")
    from qgen.runtime.vulkan.device import VulkanDevice

    return VulkanDevice(f"vulkan:{number}", found[number], arch)


def _adapters() -> "list[Adapter]":
    try:
        from qgen.runtime.vulkan.adapters import adapters
    except ImportError:
        raise Error(MISSING_EXTRA) from None
    except OSError:
        raise Error("the Vulkan loader, libvulkan.so.1, is not installed; on Debian it is libvulkan1") from None
    return adapters()
