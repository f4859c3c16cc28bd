"""Which kernel variant runs a product: rules from the GPU's properties and the format's tile."""

from collections.abc import Iterator
from functools import lru_cache

from qgen.codegen.cuda.decoder import Decoder
from qgen.codegen.cuda.kernels import WGMMA_TOKENS
from qgen.codegen.errors import Error
from qgen.runtime.gpus import Gpu
from qgen.runtime.plans import MMVQ_TOKENS, HopperMmq, Mmvq, Plan, Shape, Variant, divide_up


@lru_cache(maxsize=4096)
def plan_for(gpu: Gpu, decoder: Decoder, shape: Shape) -> Plan:
    variants = _mmvq(gpu, decoder, shape) if shape.tokens <= MMVQ_TOKENS else _hopper_mmq(gpu, shape)
    for variant in variants:
        if plan := variant.plan(gpu, decoder, shape):
            return plan
    raise Error(f"the tiles and tables of {decoder.spec.name} do not fit the shared memory of the {gpu.name}")


def _mmvq(gpu: Gpu, decoder: Decoder, shape: Shape) -> Iterator[Variant]:
    """The best first, then ones that need less shared memory."""
    fused = shape.tokens <= 2
    for strips, depth in ((2, 2), (1, 2), (1, 1)):
        yield Mmvq(fused, strips, depth, 8, 128 if fused else 168)


def _hopper_mmq(gpu: Gpu, shape: Shape) -> Iterator[Variant]:
    tokens = next((n for n in WGMMA_TOKENS if n >= divide_up(shape.tokens, divide_up(shape.tokens, 256))), 256)
    tiles = divide_up(shape.strips, 8) * divide_up(shape.tokens, tokens)
    splits = max(1, min(8, gpu.multiprocessors // tiles))
    for depth in (2, 1):
        yield HopperMmq(tokens, 8, 256 if tokens <= 64 else 64, depth, splits)
