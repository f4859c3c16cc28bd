"""The kernels that come before and after a product's own, and the scratch memory that they share with it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qgen.codegen.lowering.decoder import Decoder
from qgen.codegen.lowering.tile import TILE_COLUMNS, TILE_ROWS
from qgen.codegen.targets.cuda import kernels
from qgen.codegen.targets.cuda.kernels import Rounding
from qgen.codegen.targets.cuda.target import CUDA
from qgen.runtime.cuda.gpus import Gpu
from qgen.runtime.cuda.plan.launches import Launch
from qgen.runtime.cuda.plan.resources import takes_panels
from qgen.runtime.problem import Plan, Problem, ScratchLayout, divide_up, round_up

_MOST_COUNTED_IDS = 1 << 20  # by all preparing thread blocks together; a kernel of its own routes more in less time
_IDS_A_THREAD = 4
_LARGEST_FAN_OUT = 64
_BUSY_WARPS = 32  # of a multiprocessor

_Preparing = tuple[Launch, dict[str, int]]  # with the members that its segments need


def surrounded(gpu: Gpu, plan: Plan, *, prepares: bool = True, has_partials: bool = False) -> Plan:
    """Adds the kernels that sort the tokens by expert and round them, and that add up the splits and the experts.

    A segment's `scratch` is where its tokens lie, counted from the start of the plan's.
    Its other places count from that.
    """
    problem, members, scratch = plan.problem, [dict(segment) for segment in plan.members], ScratchLayout()
    before, after, first = list[Launch](), list[Launch](), members[0]
    places = first["token_tiles"] * first["tile_tokens"]
    if not prepares:
        scratch.take(1)  # a place of 0 would mean that there is none
    else:
        rotations = [segment.format.rotation for segment in problem.segments]
        kinds: Sequence[Rounding | int] = _roundings(problem, first) if takes_panels(plan) else rotations
        for kind in dict.fromkeys(kinds):
            if isinstance(kind, Rounding):
                preparing, numbers = _prepare_panels(problem, kind, places, scratch)
            else:
                preparing, numbers = _prepare_f16(gpu, problem, kind, places, first["splits"], scratch)
            before.append(preparing._replace(segment=kinds.index(kind)))
            members = [own | numbers if own_kind == kind else own for own, own_kind in zip(members, kinds, strict=True)]
    for index, (segment, own) in enumerate(zip(problem.segments, members, strict=True) if has_partials else ()):
        sums = problem.tokens * segment.strips * TILE_ROWS
        after.append(_in_fours(gpu, kernels.ADD_SPLITS, sums)._replace(segment=index))
        own["partials_at"] = scratch.take(4 * own["parts"] * sums << problem.gated) - own.get("scratch", 0)
    if problem.experts and prepares:
        routes_at = scratch.take(4 * (2 * first["token_tiles"] + places + problem.tokens + 1))  # a Routes
        before = _routed(gpu, problem, *before)
        members[0] |= {"routes_at": routes_at, "fan_out": _fan_out(problem), "is_routed_ahead": len(before) > 1}
    if "mix" in problem.operands:
        sums = problem.tokens * problem.strips * TILE_ROWS
        after.append(_in_fours(gpu, kernels.MIX, sums // problem.top_k))
        members[0]["unmixed_at"] = scratch.take(4 * sums)
    return replace(plan, launches=(*before, *plan.launches, *after), members=tuple(members), scratch_bytes=scratch.size)


def norm_launch(kernel: kernels.Kernel, tokens: int, columns: int) -> Launch:
    """For a kernel that gives each token a thread block, whose warps take the panels in turn (norm.cuh)."""
    panels = divide_up(columns, TILE_COLUMNS)
    return Launch(kernel, tokens, min(kernel.threads, 32 * panels), shared_bytes=4 * round_up(panels, 4))


def _in_fours(gpu: Gpu, kernel: kernels.Kernel, results: int) -> Launch:
    """For a kernel whose threads take four results each. Few of those are still spread over the whole GPU."""
    threads = min(kernel.threads, round_up(divide_up(results, 4 * gpu.multiprocessors), 32))
    return Launch(kernel, divide_up(results, 4 * threads), threads)


def _roundings(problem: Problem, members: Mapping[str, int]) -> list[Rounding]:
    """How each segment's tokens are prepared.

    As a rule the size of int8's groups changes only their sums, which only an offset reads, and so most segments can
    share their tokens.
    """
    decoders = [CUDA.lower(segment.format) for segment in problem.segments]
    usual = next((decoder.group for decoder in decoders if decoder.offset), decoders[0].group)

    def rounding(decoder: Decoder) -> Rounding:
        group = decoder.group if decoder.offset or members.get("is_half_deep") else usual
        floats = decoder.spec.codebook.is_float
        return Rounding(32 if floats else group, floats, decoder.spec.rotation)

    return [*map(rounding, decoders)]


def _fan_out(problem: Problem) -> int:
    return problem.sharing if problem.sharing <= _LARGEST_FAN_OUT else 1


def _prepare_panels(problem: Problem, rounding: Rounding, places: int, scratch: ScratchLayout) -> _Preparing:
    kernel = kernels.prepare_panels(rounding, normed="norm" in problem.operands, routed=bool(problem.experts))
    numbers = {"scratch": scratch.take(divide_up(places, 8) * problem.panels * kernels.prepared_panel(rounding).bytes)}
    if "norm" in problem.operands or problem.experts:
        return norm_launch(kernel, problem.tokens // _fan_out(problem), problem.columns), numbers
    return Launch(kernel, grid=divide_up(problem.tokens, 8) * problem.panels), numbers


def _prepare_f16(
    gpu: Gpu, problem: Problem, rotation: int, places: int, splits: int, scratch: ScratchLayout
) -> _Preparing:
    """Thread blocks are large, since multiprocessors that the last kernel left idle take as many as will fit."""
    inputs, each, normed = problem.tokens // _fan_out(problem), 2, "norm" in problem.operands
    narrow = not normed and rotation == 1 and dict(problem.dtypes).get("x", "float32") != "float32"
    kernel = kernels.prepare_f16(normed=normed, routed=bool(problem.experts), narrow=narrow, rotation=rotation)
    panel_bytes = kernels.window_panel(narrow=narrow).bytes
    window = min(divide_up(problem.panels, splits), gpu.shared_bytes // 2 // panel_bytes)
    if not problem.invariant:  # the number of warps decides the order in which a norm adds its squares
        waves = inputs * problem.panels / (_BUSY_WARPS * gpu.multiprocessors)
        each = 1 if waves <= 1 else 2 if waves <= 4 else 4  # panels of a warp, whose start costs more than a panel
    threads = min(kernel.threads, 32 * divide_up(window, each))
    at = scratch.take(2 * places * problem.panels * TILE_COLUMNS)
    numbers = {"scratch": at, "token_scales_at": scratch.take(8 * places * splits) - at, "window": window}
    return Launch(kernel, inputs * splits, threads, shared_bytes=panel_bytes * window + 8 * 32), numbers


def _routed(gpu: Gpu, problem: Problem, preparing: Launch) -> list[Launch]:
    """The preparing kernel with room to sort its own tokens, or after a kernel that sorts them all (route.cuh)."""
    counter_bytes, counting = 4 * (2 * problem.experts + 32), round_up(divide_up(problem.tokens, _IDS_A_THREAD), 32)
    preparing = preparing._replace(shared_bytes=preparing.shared_bytes + 16 * _fan_out(problem) + counter_bytes)
    if preparing.grid * problem.tokens > _MOST_COUNTED_IDS:
        threads = min(kernels.ROUTE.threads, counting)
        grid = min(gpu.multiprocessors, divide_up(problem.tokens, threads))
        return [Launch(kernels.ROUTE, grid, threads, counter_bytes), preparing]
    if problem.invariant:
        return [preparing]
    helping = min(
        counting, preparing.kernel.threads, 32 * divide_up(_BUSY_WARPS // 2 * gpu.multiprocessors, preparing.grid)
    )
    return [preparing._replace(threads=max(preparing.threads, helping))]
