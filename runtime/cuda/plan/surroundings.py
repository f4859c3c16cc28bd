"""The kernels that come before and after a product's own, and the scratch memory that they share with it."""

from dataclasses import replace

from qgen.codegen.lowering.tile import TILE_COLUMNS, TILE_ROWS
from qgen.codegen.targets.cuda import kernels
from qgen.codegen.targets.cuda.target import CUDA
from qgen.runtime.cuda.plan.launches import Launch
from qgen.runtime.problem import Plan, Problem, ScratchLayout, divide_up, round_up


def surrounded(plan: Plan, *, prepares: bool = True, has_partials: bool = False) -> Plan:
    """Adds the kernels that sort the tokens by expert and round them, and that add up the splits and the experts.

    A segment's `scratch` is where its tokens lie, counted from the start of the plan's.
    Its other places count from that.
    """
    problem, members, scratch = plan.problem, [dict(segment) for segment in plan.members], ScratchLayout()
    before, after, first = list[Launch](), list[Launch](), members[0]
    places = first["token_tiles"] * first["tile_tokens"]
    if not prepares:
        scratch.take(1)  # a place of 0 would mean that there is none
    elif plan.int8:
        groups = _groups(problem)
        for group in dict.fromkeys(groups):
            before.append(_prepare_int8(problem, group)._replace(segment=groups.index(group)))
            at = scratch.take(divide_up(places, 8) * problem.panels * kernels.PREPARED_PANEL.bytes)
            for own in (own for own, own_group in zip(members, groups, strict=True) if own_group == group):
                own["scratch"] = at
    else:
        before.append(_prepare_f16(problem))
        scratch.take(2 * places * problem.panels * TILE_COLUMNS)
        token_scales_at = scratch.take(4 * places)
        members = [own | {"token_scales_at": token_scales_at} for own in members]
    for index, (segment, own) in enumerate(zip(problem.segments, members, strict=True) if has_partials else ()):
        sums = problem.tokens * segment.strips * TILE_ROWS
        after.append(Launch(kernels.ADD_SPLITS, grid=divide_up(sums, 4 * 256), segment=index))
        own["partials_at"] = scratch.take(4 * own["splits"] * sums << problem.gated) - own.get("scratch", 0)
    if problem.experts and prepares:
        warps, counters = min(32, divide_up(max(problem.tokens, problem.experts), 32)), 2 * problem.experts + 1
        before.insert(0, Launch(kernels.ROUTE, 1 + divide_up(problem.tokens, warps), 32 * warps, 4 * counters))
        members[0]["routes_at"] = scratch.take(4 * (2 * first["token_tiles"] + places + problem.tokens))  # a Routes
    if "mix" in problem.operands:
        sums = problem.tokens * problem.strips * TILE_ROWS
        after.append(Launch(kernels.MIX, grid=divide_up(sums // problem.top_k, 4 * 256)))
        members[0]["unmixed_at"] = scratch.take(4 * sums)
    return replace(plan, launches=(*before, *plan.launches, *after), members=tuple(members), scratch_bytes=scratch.size)


def _groups(problem: Problem) -> list[int]:
    """The size of the groups whose sums each segment's tokens need. Only an offset reads those, so most can share."""
    decoders = [CUDA.lower(segment.format) for segment in problem.segments]
    usual = next((decoder.group for decoder in decoders if decoder.offset), decoders[0].group)
    return [decoder.group if decoder.offset else usual for decoder in decoders]


def _prepare_int8(problem: Problem, group: int) -> Launch:
    if "norm" not in problem.operands:
        return Launch(kernels.prepare_int8(group), grid=divide_up(problem.tokens, 8) * problem.panels)
    return norm_launch(kernels.prepare_normed_int8(group), problem.tokens, problem.columns)


def norm_launch(kernel: kernels.Kernel, tokens: int, columns: int) -> Launch:
    """For a kernel that gives each token a thread block, whose warps take the panels in turn (norm.cuh)."""
    panels = divide_up(columns, TILE_COLUMNS)
    return Launch(kernel, tokens, min(kernel.threads, 32 * panels), shared_bytes=4 * panels)


def _prepare_f16(problem: Problem) -> Launch:
    kernel, kept = (kernels.PREPARE_NORMED_F16, 16) if "norm" in problem.operands else (kernels.PREPARE_F16, 32)
    threads = min(kernel.threads, round_up(problem.panels * TILE_COLUMNS // kept, 32))  # each keeps so many values
    return Launch(kernel, problem.tokens, threads, shared_bytes=8 * 32)
