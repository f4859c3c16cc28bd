"""Which variant runs a product: the one in a tuning table, or else one chosen from the GPU's properties."""

from collections.abc import Iterator
from itertools import chain, product

from qgen.codegen.cuda.decoder import Decoder
from qgen.codegen.cuda.kernels import WGMMA_TOKENS
from qgen.codegen.cuda.tile import TILE_ROWS
from qgen.codegen.errors import Error
from qgen.runtime.gpus import Gpu
from qgen.runtime.plans import Plan, Shape, divide_up
from qgen.runtime.tuning_table import tuned_variants
from qgen.runtime.variants import HOPPER_WARPS, INT8_TOKENS, MMVQ_TOKENS, HopperMmq, Int8Mmq, Mmvq, Variant

_HEAVY_TILE = 2048  # bytes; below 4 bits a weight, instructions bound MMVQ, and above that memory does
_SHORT_ROW = 24  # blocks
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)


def plan_for(gpu: Gpu, decoder: Decoder, shape: Shape, invariant: bool = False) -> Plan:
    """An `invariant` plan gives a token the same bits whatever the number of tokens."""
    tuned = [] if invariant else tuned_variants(gpu, decoder.spec.name, shape)
    return _first_plan(gpu, decoder, shape, chain(tuned, _ranked(gpu, decoder, shape, invariant)))


def plan_by_rule(gpu: Gpu, decoder: Decoder, shape: Shape) -> Plan:
    return _first_plan(gpu, decoder, shape, _ranked(gpu, decoder, shape, False))


def _first_plan(gpu: Gpu, decoder: Decoder, shape: Shape, variants: Iterator[Variant]) -> Plan:
    for variant in variants:
        if plan := variant.plan(gpu, decoder, shape):
            return plan
    raise Error(f"the tiles and tables of {decoder.spec.name} do not fit the shared memory of the {gpu.name}")


def _ranked(gpu: Gpu, decoder: Decoder, shape: Shape, invariant: bool) -> Iterator[Variant]:
    """The best first, then ones that need less shared memory."""
    if shape.experts:
        return _for_experts(gpu, shape, invariant)
    if shape.tokens <= MMVQ_TOKENS and not invariant:
        return _mmvq(gpu, decoder, shape)
    return ranked_mmq(gpu, shape, (_invariant_splits(gpu, shape),) if invariant else _SPLITS)


def _mmvq(gpu: Gpu, decoder: Decoder, shape: Shape) -> Iterator[Variant]:
    late, short = decoder.tile.size >= _HEAVY_TILE, shape.blocks <= _SHORT_ROW
    # With dependent launch a deep ring only delays the tokens, which queue behind it. Without, it hides latency.
    depths = (1,) if gpu.has_dependent_launch else (2, 1)
    if shape.tokens <= 2 and short:
        yield Mmvq(shape.tokens, 1, 64, 2, bulk=True)  # leaves half of a multiprocessor to the next kernel
    if shape.tokens <= 1 + short:  # every thread block quantizes every token, which pays only if there is little
        yield from (Mmvq(shape.tokens, 1, 128, depth) for depth in (2, 1))
    if shape.tokens > 8 and shape.all_strips > gpu.multiprocessors:
        yield from (Mmvq(16, 2, 255, depth, late=True) for depth in depths)
    if shape.tokens > 8:
        yield from (Mmvq(16, 1, 128, depth, late=True) for depth in depths)
    yield from (Mmvq(4 if shape.tokens <= 4 else 8, 1, 112, depth, late=late) for depth in depths)


def _for_experts(gpu: Gpu, shape: Shape, invariant: bool) -> Iterator[Variant]:
    mean = shape.tokens / shape.experts
    if mean <= 1.25 and not invariant:  # few experts are named twice, so sorting would not pay
        yield from (Mmvq(1, 1, 64, 2, bulk=bulk, blocks=2) for bulk in (True, False))
    if mean <= 4.5 and not invariant:
        yield from (Mmvq(8, 1, 112, depth, blocks=2) for depth in (2, 1))
    if mean <= 10 and not invariant and not gpu.has_wgmma:
        yield from (Mmvq(16, 1, 128, depth, blocks=2) for depth in (2, 1))
    yield from ranked_mmq(gpu, shape, (1,))


def _invariant_splits(gpu: Gpu, shape: Shape) -> int:
    """Enough to keep the GPU busy with few tokens, but few enough that many tokens do not drown in partial sums."""
    return max(1, min(4, shape.blocks // 8, gpu.multiprocessors // divide_up(shape.all_strips, HOPPER_WARPS)))


def ranked_mmq(gpu: Gpu, shape: Shape, splits: tuple[int, ...] = _SPLITS) -> Iterator[Variant]:
    """By their estimated time."""
    sizes = product(WGMMA_TOKENS, [HOPPER_WARPS]) if gpu.has_wgmma else product(INT8_TOKENS, (16, 8, 4))
    choices = [(tokens, strips, parts) for tokens, strips in sizes for parts in splits if parts <= shape.blocks]
    for tokens, strips, parts in sorted(choices, key=lambda choice: _microseconds(gpu, shape, *choice)):
        if not gpu.has_wgmma:
            yield Int8Mmq(tokens, min(strips, 8), divide_up(strips, 8), parts)
            continue
        if _thread_blocks(shape, tokens, strips, parts) > gpu.multiprocessors:
            yield from (HopperMmq(tokens, columns, parts, 1, resident=2) for columns in (256, 128) if tokens <= 96)
        yield from (HopperMmq(tokens, columns, parts) for columns in (256, 128, 64) if tokens < 128 or columns < 256)


def _thread_blocks(shape: Shape, tokens: int, strips: int, splits: int) -> float:
    tiles: float = divide_up(shape.tokens, tokens)
    if shape.experts:  # an expert's tokens vary by about the root of their mean
        mean = shape.tokens / shape.experts
        counts = [max(1, round(mean + deviation * mean**0.5)) for deviation in (-1.5, -0.7, -0.2, 0.2, 0.7, 1.5)]
        tiles = min(shape.experts, shape.tokens) * sum(divide_up(count, tokens) for count in counts) / len(counts)
    return tiles * divide_up(shape.all_strips, strips) * splits


def _microseconds(gpu: Gpu, shape: Shape, tokens: int, strips: int, splits: int) -> float:
    """Fitted on an H100. Only the order of the estimates matters."""
    if gpu.has_wgmma:
        step = max(0.75 + 0.004 * tokens, 0.2 + 0.0105 * tokens)
    else:
        step = (0.5 + 0.045 * tokens) * {16: 1, 8: 0.65, 4: 0.5}[strips]
    waves = _thread_blocks(shape, tokens, strips, splits) / gpu.multiprocessors
    block = divide_up(shape.blocks, splits) * step + 1.5 + tokens * strips / 700
    partials = 2 + splits * shape.tokens * shape.all_strips * TILE_ROWS * 4 / 2.5e6 if splits > 1 else 0
    return (max(waves, 1) if shape.experts else -(-waves // 1)) * block + partials
