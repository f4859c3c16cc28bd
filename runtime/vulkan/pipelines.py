"""Turns SPIR-V into pipelines. All have one layout: a struct in a uniform buffer, and a Dispatch as push constants."""

from typing import Any

import vulkan as vk

from qgen.codegen.arguments import PRODUCT
from qgen.codegen.targets.vulkan.shaders import DISPATCH
from qgen.runtime.problem import round_up
from qgen.runtime.vulkan.adapters import Adapter
from qgen.runtime.vulkan.memory import ALIGNMENT

ARGUMENT_BYTES = round_up(PRODUCT.size, ALIGNMENT)  # of any struct
_STAGE, _UNIFORM = vk.VK_SHADER_STAGE_COMPUTE_BIT, vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC


class Pipelines:
    def __init__(self, adapter: Adapter, device: Any) -> None:
        self._adapter, self._device = adapter, device
        binding = vk.VkDescriptorSetLayoutBinding(descriptorType=_UNIFORM, descriptorCount=1, stageFlags=_STAGE)
        set_layout = vk.VkDescriptorSetLayoutCreateInfo(pBindings=[binding])
        self._set_layout = vk.vkCreateDescriptorSetLayout(device, set_layout, None)
        constants = vk.VkPushConstantRange(stageFlags=_STAGE, size=DISPATCH.size)
        layout = vk.VkPipelineLayoutCreateInfo(pSetLayouts=[self._set_layout], pPushConstantRanges=[constants])
        self.layout = vk.vkCreatePipelineLayout(device, layout, None)

    def descriptor_sets(self, buffer: Any) -> Any:
        """The one set through which shaders read their struct, at any aligned offset in the buffer."""
        device, size = self._device, vk.VkDescriptorPoolSize(type=_UNIFORM, descriptorCount=1)
        pool = vk.vkCreateDescriptorPool(device, vk.VkDescriptorPoolCreateInfo(maxSets=1, pPoolSizes=[size]), None)
        request = vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=[self._set_layout])
        sets, window = (
            vk.vkAllocateDescriptorSets(device, request),
            vk.VkDescriptorBufferInfo(buffer, 0, ARGUMENT_BYTES),
        )
        write = vk.VkWriteDescriptorSet(
            dstSet=sets[0], descriptorCount=1, descriptorType=_UNIFORM, pBufferInfo=[window]
        )
        vk.vkUpdateDescriptorSets(device, 1, [write], 0, None)
        return sets

    def make(self, code: bytes) -> Any:
        """Several threads may call it at once."""
        device, adapter = self._device, self._adapter
        module = vk.vkCreateShaderModule(device, vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code), None)
        subgroup = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=adapter.gpu.subgroup)
        stage = vk.VkPipelineShaderStageCreateInfo(
            pNext=subgroup if adapter.sets_subgroup else None,
            flags=vk.lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT,
            stage=_STAGE,
            module=module,
            pName="main",
        )
        try:
            request = vk.VkComputePipelineCreateInfo(stage=stage, layout=self.layout)
            return vk.vkCreateComputePipelines(device, vk.VK_NULL_HANDLE, 1, [request], None)[0]
        finally:
            vk.vkDestroyShaderModule(device, module, None)
