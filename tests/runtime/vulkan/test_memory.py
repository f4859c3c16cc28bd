import numpy as np
import pytest
from support import assert_close, assert_same_bits, matrix, vulkan_or_skip

import qgen
from qgen.codegen.cases import expert_ids, gaussian_tokens


@pytest.fixture
def own_device():
    """One on which nothing else has allocated."""
    name = vulkan_or_skip().name
    from qgen.runtime.vulkan.adapters import adapters
    from qgen.runtime.vulkan.device import VulkanDevice

    return VulkanDevice(name, adapters()[0], None)


def test_buffers_never_overlap_and_their_memory_returns(own_device):
    rng, kept = np.random.default_rng(0), []
    for _ in range(2000):
        kept.append(own_device.allocate(int(2 ** rng.uniform(0, 26))))
        if len(kept) > 30:
            kept.pop(rng.integers(len(kept)))
        spans = sorted((buffer.pointer, buffer.pointer + buffer.size) for buffer in kept)
        assert (np.diff(np.ravel(spans)) >= 0).all()
    large = own_device.allocate(300 << 20).pointer
    kept.clear()
    own_device.synchronize()
    assert all(block.is_unused for block in own_device._memory._blocks)
    assert not own_device.owns(large)


def test_more_bytes_than_the_staging_buffer_holds(own_device):
    sent = np.random.default_rng(0).integers(256, size=(40 << 20) + 3, dtype=np.uint8)
    buffer, received = own_device.to_device(sent), np.empty_like(sent)
    own_device.download(buffer.pointer, received)
    assert_same_bits(received, sent)


def test_running_out_of_memory_is_an_error_that_loses_nothing(monkeypatch):
    weights, values = matrix("Q4_0", 16, 32, device := vulkan_or_skip())
    import vulkan

    def refuse(*_):
        raise vulkan.VkErrorOutOfDeviceMemory

    with pytest.raises(qgen.Error, match="bytes in one buffer"):
        device.allocate(1 << 62)
    monkeypatch.setattr(vulkan, "vkAllocateMemory", refuse)
    with pytest.raises(qgen.Error, match="is out of memory"):
        device.allocate(1 << 30)
    monkeypatch.undo()
    np.testing.assert_array_equal(weights.dequantize(), values)


def test_grids_and_queues_that_must_be_cut_up(monkeypatch):
    device = vulkan_or_skip()
    monkeypatch.setattr("qgen.runtime.vulkan.commands._MOST_WORKGROUPS", 2)
    monkeypatch.setattr("qgen.runtime.vulkan.commands._ALL_ARGUMENT_BYTES", 1024)
    weights, values = matrix("Q4_0", 600, 800, device, experts=2)
    np.testing.assert_array_equal(weights.dequantize(), values)
    for tokens in (3, 40):
        x, ids = gaussian_tokens(tokens, 800), expert_ids(tokens, 1, 2)
        assert_close(qgen.matmul_experts(x[:, None], weights, ids)[:, 0], np.einsum("tc,trc->tr", x, values[ids[:, 0]]))
