"""Which kernel variant runs a product: rules from the GPU's properties and the format's tile."""

from collections.abc import Iterator

from qgen.codegen.cuda.decoder import Decoder
from qgen.codegen.cuda.kernels import WGMMA_TOKENS
from qgen.codegen.errors import Error
from qgen.runtime.gpus import Gpu
from qgen.runtime.plans import Plan, Shape, divide_up
from qgen.runtime.variants import MMVQ_TOKENS, HopperMmq, Int8Mmq, Mmvq, Variant


def plan_for(gpu: Gpu, decoder: Decoder, shape: Shape, invariant: bool = False) -> Plan:
    few = shape.tokens <= MMVQ_TOKENS and not invariant
    for variant in _mmvq(gpu, decoder, shape) if few else _mmq(gpu, shape, invariant):
        if plan := variant.plan(gpu, decoder, shape):
            return plan
    raise Error(f"the tiles and tables of {decoder.spec.name} do not fit the shared memory of the {gpu.name}")


def _mmvq(gpu: Gpu, decoder: Decoder, shape: Shape) -> Iterator[Variant]:
    """The best first, then ones that need less shared memory."""
    fused = shape.tokens <= (8 if shape.experts else 2)
    tokens = (1 if shape.experts else shape.tokens) if fused else 4 if shape.tokens <= 4 else 8 if shape.tokens <= 8 else 16
    for strips, depth in ((2, 2), (1, 2), (1, 1)):
        yield Mmvq(fused, tokens, strips, gpu.has_wgmma, depth, 8, 168)


def _mmq(gpu: Gpu, shape: Shape, invariant: bool) -> Iterator[Variant]:
    tokens = next((n for n in WGMMA_TOKENS if n >= divide_up(shape.tokens, divide_up(shape.tokens, 256))), 256)
    splits = 2
    yield HopperMmq(tokens, 8, 256 if tokens <= 64 else 64, True, 2, splits)
    yield Int8Mmq(64, 8, 2, splits)
    yield Int8Mmq(32, 4, 1, splits)
