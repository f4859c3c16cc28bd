"""Choosing a device, and the messages when there is none."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support import matrix, vulkan_or_skip

import qgen
from qgen.runtime.vulkan import opening

PRODUCT = """
import sys, numpy as np
sys.modules.update(dict.fromkeys({absent}))
import qgen
fmt = qgen.load_format("Q8_0")
try:
    weights = qgen.Weights(fmt, fmt.pack(fmt.unpack(np.zeros((3, 34), np.uint8))), device="vulkan")
    print(qgen.matmul(np.ones(32, np.float32), weights))
except qgen.Error as error:
    print(error)
"""


def printed(absent=(), **environment):
    command = [sys.executable, "-c", PRODUCT.format(absent=absent)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True).stdout


def test_it_needs_no_cuda():
    vulkan_or_skip()
    assert printed(absent=["cuda", "pycuda", "cupy", "torch", "numba"]) == "[0. 0. 0.]\n"


def test_the_message_names_what_is_not_installed():
    vulkan_or_skip()
    assert "pip install 'qgen-kernels[vulkan]'" in printed(absent=["vulkan"])
    assert "no Vulkan driver was found" in printed(VK_DRIVER_FILES="/absent.json")


@pytest.fixture
def machine(monkeypatch):
    """Pretends that there are devices of these kinds, in this order, each with what it lacks."""
    device = vulkan_or_skip()
    from qgen.runtime.vulkan import adapters

    def machine(*devices):
        real = adapters.adapters()[0]
        kinds = {"discrete": 0, "integrated": 1, "cpu": 4}
        fakes = (
            replace(real, gpu=replace(device.gpu, name=kind), rank=kinds[kind], lacks=lacks) for kind, lacks in devices
        )
        monkeypatch.setattr(adapters.vk, "vkEnumeratePhysicalDevices", lambda _: fakes)
        monkeypatch.setattr(adapters, "_described", lambda _, fake: fake)
        found = adapters.adapters.__wrapped__()
        monkeypatch.setattr(opening, "_adapters", lambda: found)
        return [adapter.gpu.name for adapter in found]

    return machine


def test_a_discrete_gpu_comes_first(machine):
    assert machine(("cpu", ()), ("integrated", ()), ("discrete", ())) == ["discrete", "integrated", "cpu"]
    assert opening._first_usable.__wrapped__() == 0
    with pytest.raises(qgen.Error, match=r"no vulkan:3; this machine has vulkan:0 \(discrete\), vulkan:1"):
        opening._opened.__wrapped__(3, None)


def test_a_cpu_is_not_chosen_in_silence(machine):
    machine(("cpu", ()), ("discrete", ("shaderInt64",)))
    with pytest.warns(UserWarning, match='runs on the CPU, slowly: discrete lacks shaderInt64. Name it as "vulkan:1"'):
        assert opening._first_usable.__wrapped__() == 1
    with pytest.raises(qgen.Error, match=r"vulkan:0 \(discrete\) cannot run the shaders: it lacks shaderInt64"):
        opening._opened.__wrapped__(0, None)


def test_with_no_usable_device_each_says_what_it_lacks(machine):
    machine(("integrated", ("Vulkan 1.3",)), ("discrete", ("shaderInt8", "shaderInt64")))
    with pytest.raises(qgen.Error, match=r"discrete lacks shaderInt8, shaderInt64; integrated lacks Vulkan 1\.3"):
        opening._first_usable.__wrapped__()


def test_a_feature_that_the_driver_denies_is_noticed(monkeypatch):
    vulkan_or_skip()
    from qgen.runtime.vulkan import adapters

    monkeypatch.setattr(adapters, "_NEEDED", (("textureCompressionASTC_LDR", "shaderInt64"),))
    assert adapters.adapters.__wrapped__()[0].lacks == ("textureCompressionASTC_LDR",)


def test_what_only_cuda_does_is_refused():
    weights, _ = matrix("Q4_0", 16, 32, device := vulkan_or_skip())
    x = np.zeros((1, 32), np.float32)
    with pytest.raises(qgen.Error, match="choose_experts runs on CUDA"):
        qgen.choose_experts(x, x, 1, device=device)
    with pytest.raises(qgen.Error, match="cannot run the architecture 'sm_80'"):
        vulkan_or_skip("sm_80")
    with pytest.raises(qgen.Error, match="vulkan:0 takes NumPy arrays, not torch ones"):
        qgen.matmul(pytest.importorskip("torch").zeros(32), weights)
