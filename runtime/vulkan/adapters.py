"""The machine's Vulkan devices, and what each of them can do."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import vulkan as vk

from qgen.codegen.errors import Error
from qgen.codegen.targets.vulkan.shaders import MOST_THREADS, MatrixShape
from qgen.runtime.vulkan.gpus import LEAST_SHARED_BYTES, Gpu

VERSION = vk.VK_MAKE_VERSION(1, 3, 0)
MATRIX_EXTENSION = "VK_KHR_cooperative_matrix"
# The features that the shaders use, by the struct that has them: 1.0's, 1.1's, 1.2's, 1.3's and the extension's.
Features = tuple[tuple[str, ...], ...]
_NEEDED: Features = (
    ("shaderInt16", "shaderInt64"),
    ("storageBuffer16BitAccess",),
    ("bufferDeviceAddress", "shaderInt8", "storageBuffer8BitAccess", "uniformBufferStandardLayout"),
    ("shaderIntegerDotProduct", "subgroupSizeControl", "computeFullSubgroups"),
    (),
)
_FOR_MATRICES: Features = (
    (),
    (),
    ("shaderFloat16", "vulkanMemoryModel", "vulkanMemoryModelDeviceScope"),
    (),
    ("cooperativeMatrix",),
)
_SUBGROUP_OPERATIONS = vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
_KINDS = (  # from the one that is preferred
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU,
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
    vk.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU,
    vk.VK_PHYSICAL_DEVICE_TYPE_OTHER,
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU,
)


@dataclass(frozen=True, eq=False)
class Adapter:
    """A physical device. If it lacks anything, the members after `lacks` mean nothing."""

    handle: Any
    gpu: Gpu
    rank: int  # of its kind
    lacks: tuple[str, ...]
    driver: str = ""
    sets_subgroup: bool = False  # whether a pipeline must ask for its subgroup size
    largest_allocation: int = 0

    @property
    def is_cpu(self) -> bool:
        return bool(_KINDS[self.rank] == vk.VK_PHYSICAL_DEVICE_TYPE_CPU)

    def enabled_features(self) -> list[Any]:
        """A chain of structs for making a device, the first of which heads it."""
        chain = _feature_chain(has_extension=bool(self.gpu.matrix))
        for features in (_NEEDED, _FOR_MATRICES) if self.gpu.matrix else (_NEEDED,):
            for holder, name in _in_chain(chain, features):
                setattr(holder, name, vk.VK_TRUE)
        return chain


@cache
def adapters() -> list[Adapter]:
    """Discrete GPUs come first, and CPUs last."""
    application = vk.VkApplicationInfo(pApplicationName="qgen", apiVersion=VERSION)
    try:
        instance = vk.vkCreateInstance(vk.VkInstanceCreateInfo(pApplicationInfo=application), None)
        handles = vk.vkEnumeratePhysicalDevices(instance)
    except vk.VkError as error:
        raise Error(f"no Vulkan driver was found ({type(error).__name__}); install your GPU's driver") from None
    return sorted((_described(instance, handle) for handle in handles), key=lambda adapter: adapter.rank)


def _described(instance: Any, handle: Any) -> Adapter:
    basic = vk.vkGetPhysicalDeviceProperties(handle)
    name, rank, limits = basic.deviceName, _KINDS.index(basic.deviceType), basic.limits
    if basic.apiVersion < VERSION:
        return Adapter(handle, Gpu(name), rank, lacks=("Vulkan 1.3",))
    v13 = vk.VkPhysicalDeviceVulkan13Properties()
    v12 = vk.VkPhysicalDeviceVulkan12Properties(pNext=v13)
    v11 = vk.VkPhysicalDeviceVulkan11Properties(pNext=v12)
    _fill_in(handle, v11)
    extensions = {extension.extensionName for extension in vk.vkEnumerateDeviceExtensionProperties(handle, None)}
    chain = _feature_chain(has_extension=MATRIX_EXTENSION in extensions)
    vk.lib.vkGetPhysicalDeviceFeatures2(handle, vk.ffi.addressof(chain[0]))

    def absent(features: Features) -> list[str]:
        return [name for holder, name in _in_chain(chain, features) if not getattr(holder, name)]

    has_choice = v13.minSubgroupSize < v13.maxSubgroupSize
    sets_subgroup = has_choice and bool(v13.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT)
    subgroup = min(max(32, v13.minSubgroupSize), v13.maxSubgroupSize) if sets_subgroup else v11.subgroupSize
    threads = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
    threads = min(threads, subgroup * v13.maxComputeWorkgroupSubgroups) if sets_subgroup else threads
    needs = {
        f"workgroups of {MOST_THREADS} threads": threads >= MOST_THREADS,
        f"{LEAST_SHARED_BYTES >> 10} KB of shared memory": limits.maxComputeSharedMemorySize >= LEAST_SHARED_BYTES,
        "subgroups of 4 to 64 threads": 4 <= subgroup <= 64,
        "subgroup shuffles and arithmetic": not _SUBGROUP_OPERATIONS & ~v11.subgroupSupportedOperations,
        "shaderSignedZeroInfNanPreserveFloat32": v12.shaderSignedZeroInfNanPreserveFloat32,
    }
    knows_subgroup = sets_subgroup or not has_choice  # which MMQ's matrices are shared out by
    has_matrices = MATRIX_EXTENSION in extensions and knows_subgroup and not absent(_FOR_MATRICES)
    matrix = _matrix_shape(instance, handle) if has_matrices else None
    return Adapter(
        handle,
        Gpu(name, limits.maxComputeSharedMemorySize, _cores(handle, extensions), subgroup, matrix),
        rank,
        lacks=(*absent(_NEEDED), *(need for need, is_met in needs.items() if not is_met)),
        driver=" ".join(vk.ffi.string(text).decode(errors="replace") for text in (v12.driverName, v12.driverInfo)),
        sets_subgroup=sets_subgroup,
        largest_allocation=min(v11.maxMemoryAllocationSize, v13.maxBufferSize),
    )


def _fill_in(handle: Any, properties: Any) -> None:
    head = vk.VkPhysicalDeviceProperties2(pNext=properties)
    vk.lib.vkGetPhysicalDeviceProperties2(handle, vk.ffi.addressof(head))


def _cores(handle: Any, extensions: set[str]) -> int:
    for extension, struct, member in (
        ("VK_NV_shader_sm_builtins", vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV, "shaderSMCount"),
        ("VK_AMD_shader_core_properties2", vk.VkPhysicalDeviceShaderCoreProperties2AMD, "activeComputeUnitCount"),
    ):
        if extension in extensions:
            _fill_in(handle, properties := struct())
            return int(getattr(properties, member))
    return Gpu.cores


def _feature_chain(has_extension: bool) -> list[Any]:
    chain = [vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR()] if has_extension else []
    for struct in (
        vk.VkPhysicalDeviceVulkan13Features,
        vk.VkPhysicalDeviceVulkan12Features,
        vk.VkPhysicalDeviceVulkan11Features,
        vk.VkPhysicalDeviceFeatures2,
    ):
        chain.insert(0, struct(pNext=chain[0] if chain else None))
    return chain


def _in_chain(chain: list[Any], features: Features) -> list[tuple[Any, str]]:
    holders = chain[0].features, *chain[1:]
    return [(holder, name) for holder, names in zip(holders, features, strict=False) for name in names]


def _matrix_shape(instance: Any, handle: Any) -> MatrixShape | None:
    """The largest product from f16 to float32 whose sides are 8 or 16."""
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    query = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(instance, name.encode()))
    query(handle, count := vk.ffi.new("uint32_t *"), vk.ffi.NULL)
    blank = {"sType": vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR}
    query(handle, count, found := vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", [blank] * count[0]))
    shapes = [
        MatrixShape(one.MSize, one.NSize, one.KSize)
        for one in found
        if one.AType == one.BType == vk.VK_COMPONENT_TYPE_FLOAT16_KHR
        and one.CType == one.ResultType == vk.VK_COMPONENT_TYPE_FLOAT32_KHR
        and one.scope == vk.VK_SCOPE_SUBGROUP_KHR
        and not one.saturatingAccumulation
    ]
    return max((shape for shape in shapes if set(shape) <= {8, 16}), default=None)
