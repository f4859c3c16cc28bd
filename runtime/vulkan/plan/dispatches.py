"""A plan's dispatches: a product's own, those before and after them, and the scratch memory that they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qgen.codegen.lowering.tile import TILE_COLUMNS, TILE_ROWS
from qgen.codegen.targets.vulkan import shaders
from qgen.codegen.targets.vulkan.shaders import Shader, TokenForm
from qgen.runtime.problem import Plan, Problem, ScratchLayout, divide_up

_FEW_TOKENS = 16


class Dispatch(NamedTuple):
    shader: Shader
    x: int
    y: int = 1
    z: int = 1
    segment: int = 0  # whose struct it takes
    waits: bool = True  # for the dispatch before it


@dataclass(frozen=True)
class Part:
    """One segment's own dispatch, and the members of its struct that say how that shares out the work."""

    dispatch: Dispatch
    members: dict[str, int]


def look_up_plan(problem: Problem) -> Plan:
    shader = shaders.dequantize(problem.format)
    dispatch = Dispatch(shader, divide_up(4 * problem.tokens, shader.threads), problem.panels)
    return Plan(problem, (dispatch,), int8=False, members=({},))


def mmvq_plan(problem: Problem, parts: Sequence[Part], tile_tokens: int, *, prepares: bool) -> Plan:
    planner = _Planner(problem, parts, tile_tokens)
    shader = shaders.prepare_panels(planner.form)
    planner.scratch.take(planner.places * problem.panels * planner.form.record_bytes if prepares else 1)
    planner.route()
    if prepares:
        # With a norm, each of a token's workgroups reads all of it.
        is_shared = "norm" not in problem.operands or problem.tokens <= _FEW_TOKENS
        shares = divide_up(problem.panels * TILE_COLUMNS // 8, shader.threads) if is_shared else 1
        planner.members[0]["shares"] = shares
        planner.dispatches.append(Dispatch(shader, shares, problem.tokens))
    planner.side_by_side([part.dispatch for part in parts])
    return planner.finished(int8=not planner.form.float_levels)


def f16_plan(problem: Problem, parts: Sequence[Part], tile_tokens: int, word_places: tuple[int, ...]) -> Plan:
    planner, adding = _Planner(problem, parts, tile_tokens), shaders.ADD_SPLITS
    planner.scratch.take(2 * planner.places * problem.panels * TILE_COLUMNS)
    planner.route()
    token_scales_at = planner.scratch.take(4 * planner.places)
    for segment, own in zip(problem.segments, planner.members, strict=True):
        sums = own["splits"] * planner.places * segment.strips * TILE_ROWS << problem.gated
        own |= {"token_scales_at": token_scales_at, "partials_at": planner.scratch.take(4 * sums)}
    planner.dispatches.append(Dispatch(shaders.prepare_f16(planner.form, word_places), 1, problem.tokens))
    planner.side_by_side([part.dispatch for part in parts])
    grids = [divide_up(segment.rows, 4 * adding.threads) for segment in problem.segments]
    planner.side_by_side([Dispatch(adding, x, problem.tokens) for x in grids])
    return planner.finished(int8=False)


def by_token_form(problem: Problem, plan: Callable[[Problem], Plan]) -> Plan:
    """Segments that need their tokens prepared in different forms get a `plan` for each form, with its own scratch."""
    places: dict[TokenForm, list[int]] = {}
    for index, segment in enumerate(problem.segments):
        places.setdefault(TokenForm.of(segment.format), []).append(index)
    if len(places) == 1:
        return plan(problem)
    scratch, dispatches, members, int8 = ScratchLayout(), list[Dispatch](), dict[int, dict[str, int]](), False
    for indices in places.values():
        first, *others = (problem.segments[index] for index in indices)
        part = plan(problem._replace(format=first.format, rows=first.rows, beside=tuple(others)))
        start = scratch.take(part.scratch_bytes)
        members |= {index: {**own, "scratch": start} for index, own in zip(indices, part.members, strict=True)}
        opening, *rest = (one._replace(segment=indices[one.segment]) for one in part.launches)
        dispatches += [opening._replace(waits=not dispatches), *rest]
        int8 |= part.int8
    return Plan(problem, tuple(dispatches), int8, tuple(members[index] for index in sorted(members)), scratch.size)


class _Planner:
    """The prepared tokens must be the first thing in its scratch memory: a later place of 0 means none."""

    def __init__(self, problem: Problem, parts: Sequence[Part], tile_tokens: int) -> None:
        (self.form,) = {TokenForm.of(segment.format) for segment in problem.segments}
        self._problem, self._tiles = problem, problem.token_tiles(tile_tokens)
        self.places, self.scratch, self.dispatches = self._tiles * tile_tokens, ScratchLayout(), list[Dispatch]()
        self.members = [{"tile_tokens": tile_tokens, "token_tiles": self._tiles} | part.members for part in parts]

    def route(self) -> None:
        """Sorts the tokens by expert, unless each is a tile of its own."""
        tokens, shader = self._problem.tokens, shaders.ROUTE
        if self._problem.experts and self.places > self._tiles:
            self.members[0]["routes_at"] = self.scratch.take(4 * (2 * self._tiles + self.places + tokens))
            self.dispatches.append(Dispatch(shader, 1 + divide_up(tokens, shader.threads)))

    def side_by_side(self, dispatches: Sequence[Dispatch]) -> None:
        """One for each segment."""
        self.dispatches += [one._replace(segment=index, waits=not index) for index, one in enumerate(dispatches)]

    def finished(self, *, int8: bool) -> Plan:
        problem, shader = self._problem, shaders.MIX
        if "mix" in problem.operands:
            self.members[0]["unmixed_at"] = self.scratch.take(4 * problem.tokens * problem.rows)
            grid = divide_up(problem.rows, shader.threads), problem.tokens // problem.top_k
            self.dispatches.append(Dispatch(shader, *grid))
        return Plan(problem, tuple(self.dispatches), int8, tuple(self.members), self.scratch.size)
