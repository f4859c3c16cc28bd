"""Finds, by timing them, the variants that beat the rules on this GPU."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from qgen.codegen.cuda.decoder import Decoder
from qgen.runtime.bench import Rotation, Workload
from qgen.runtime.gpus import Gpu
from qgen.runtime.plans import Plan, Shape
from qgen.runtime.rules import plan_by_rule, ranked_mmq
from qgen.runtime.variants import MMVQ_TOKENS, HopperMmq, Mmvq, Variant

# Each is timed at its last count.
SPANS = tuple(
    range(first, last + 1)
    for first, last in ((1, 1), (2, 2), (3, 4), (5, 8), (9, 16), (17, 32), (49, 64), (97, 128), (385, 512))
)
_WORTH_KEEPING = 0.985  # of the rule's time; smaller gains are noise


def mmvq_variants(gpu: Gpu, tokens: int) -> Iterator[Mmvq]:
    """Above 16 tokens these take several tiles, which finds the crossover to MMQ."""
    depths = (1,) if gpu.has_wgmma else (1, 2, 3)
    if tokens <= 2:
        yield from (Mmvq(tokens, 1, registers, 2, bulk) for registers in (64, 128) for bulk in (False, True))
        yield from (Mmvq(tokens, 1, 128, 3), Mmvq(tokens, 1, 64, 3, bulk=True), Mmvq(tokens, 1, 64, 4, bulk=True))
    if tokens == 1:
        return
    tile = 4 if tokens <= 4 else 8 if tokens <= 8 else 16
    sizes = [(1, 112), (2, 224)] if tile < 16 else [(1, 128), (2, 224), (2, 255)]
    for strips, registers in sizes:
        for variant in (*(Mmvq(tile, strips, registers, n) for n in depths), Mmvq(tile, strips, registers, 2, True)):
            yield from (variant, replace(variant, late=True))


def _mmq_variants(gpu: Gpu, decoder: Decoder, shape: Shape) -> Iterator[Variant]:
    """The sizes that the rules rank first, and their neighbours."""
    fitting = (variant for variant in ranked_mmq(gpu, shape) if variant.plan(gpu, decoder, shape))
    for variant in islice(fitting, 4 if gpu.has_wgmma else 8):
        yield variant
        if isinstance(variant, HopperMmq) and variant.tokens <= 64:
            yield replace(variant, splits=2 * variant.splits, depth=1, resident=2)


def candidates(gpu: Gpu, decoder: Decoder, shape: Shape) -> dict[Variant, Plan]:
    variants: list[Variant] = [*mmvq_variants(gpu, shape.tokens)] if shape.tokens <= 2 * MMVQ_TOKENS else []
    if shape.tokens > MMVQ_TOKENS:
        variants += _mmq_variants(gpu, decoder, shape)
    return {variant: plan for variant in variants if (plan := variant.plan(gpu, decoder, shape))}


def best_variant(rotation: Rotation, tokens: int) -> Variant | None:
    """None if the rules do as well. One round finds the two best, and a full measurement decides."""
    workload, gpu, decoder = Workload(rotation, tokens), rotation.device.gpu, rotation.weights.decoder
    plans = candidates(gpu, decoder, workload.shape)
    rotation.device.prepare((decoder.spec, launch.kernel) for plan in plans.values() for launch in plan.launches)
    finalists = sorted(plans, key=lambda variant: workload.time(plans[variant], rounds=1))[:2]
    times: dict[Variant | None, float] = {None: _WORTH_KEEPING * workload.time(plan_by_rule(gpu, decoder, workload.shape), 3)}
    times |= {variant: workload.time(plans[variant], 3) for variant in finalists}
    return min(times, key=times.__getitem__)
