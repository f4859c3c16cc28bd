"""Finds, by timing them, the variants that beat the rules on this GPU."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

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
_NOISE = 0.015


def mmvq_variants(gpu: Gpu, tokens: int) -> Iterator[Mmvq]:
    """Above 16 tokens these take several tiles, which finds the crossover to MMQ."""
    depths = (1,) if gpu.has_wgmma else (1, 2, 3)
    if tokens <= 2:
        yield from (Mmvq(tokens, 1, 128, 2), Mmvq(tokens, 1, 64, 2, bulk=True), Mmvq(tokens, 1, 64, 3, bulk=True))
    if tokens == 1:
        yield from (Mmvq(1, 1, 64, 2), Mmvq(1, 1, 128, 3), Mmvq(1, 1, 64, 4, bulk=True))
        return
    tile = 4 if tokens <= 4 else 8 if tokens <= 8 else 16
    sizes = [(1, 112), (2, 224)] if tile < 16 else [(1, 128), (2, 224), (2, 255)]
    for strips, registers in sizes:
        bulk = [Mmvq(tile, strips, registers, 2, bulk=True)] if tile == 16 or strips == 1 else []
        for variant in (*(Mmvq(tile, strips, registers, depth) for depth in depths), *bulk):
            yield from (variant, replace(variant, late=True))


def _mmq_variants(gpu: Gpu, decoder: Decoder, shape: Shape) -> Iterator[Variant]:
    """The tilings that the rules rank first, and their neighbours."""
    tilings: dict[tuple[int, ...], Variant] = {}
    for variant in ranked_mmq(gpu, shape):
        if plan := variant.plan(gpu, decoder, shape):
            tilings.setdefault((plan.tile_tokens, plan.splits, plan.shares), variant)
    for rank, variant in enumerate(islice(tilings.values(), 2 if gpu.has_wgmma else 8)):
        yield variant
        if isinstance(variant, HopperMmq) and rank == 0:
            crowded = replace(variant, splits=2 * variant.splits, depth=1, resident=2)
            yield crowded if variant.tokens <= 64 else replace(variant, columns=256)


def candidates(gpu: Gpu, decoder: Decoder, shape: Shape) -> dict[Variant | None, Plan]:
    """None stands for the rules' choice."""
    variants: list[Variant] = [*mmvq_variants(gpu, shape.tokens)] if shape.tokens <= 2 * MMVQ_TOKENS else []
    if shape.tokens > MMVQ_TOKENS:
        variants += _mmq_variants(gpu, decoder, shape)
    plans: dict[Variant | None, Plan] = {None: plan_by_rule(gpu, decoder, shape)}
    return plans | {variant: plan for variant in variants if (plan := variant.plan(gpu, decoder, shape))}


class Result(NamedTuple):
    variant: Variant | None  # None if the rules do as well
    gain: float  # the share of the rules' time that it saves


def best_variants(rotation: Rotation) -> dict[range, Result]:
    device, weights = rotation.device, rotation.weights
    plans = {
        span: candidates(device.gpu, weights.decoder, Shape(weights.rows, weights.columns, span[-1])) for span in SPANS
    }
    launches = (launch for group in plans.values() for plan in group.values() for launch in plan.launches)
    device.prepare((weights.format, launch.kernel) for launch in launches)
    return {span: _best(Workload(rotation, span[-1]), plans[span]) for span in SPANS}


def _best(workload: Workload, plans: dict[Variant | None, Plan]) -> Result:
    """One round finds the two best, and a longer measurement sets them against the rules."""
    finalists = sorted(plans, key=lambda variant: workload.time(plans[variant], rounds=1))[:2]
    times = {variant: workload.time(plans[variant], rounds=3) for variant in (None, *finalists)}
    best = min(times, key=times.__getitem__)
    gain = 1 - times[best] / times[None]
    return Result(best, gain) if gain > _NOISE else Result(None, 0)
