"""Compiles into a plan's kernels what stays the same from call to call: sizes, types, and which operands there are.

A kernel starts and ends with code that runs just once, so each branch and each division there delays the next kernel.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from qgen.codegen.arguments import OPERANDS
from qgen.codegen.structs import Address, Fact
from qgen.runtime.cuda.plan.launches import Launch
from qgen.runtime.cuda.plan.resources import own_launch, takes_panels
from qgen.runtime.launcher import members_given
from qgen.runtime.problem import Plan, Problem

# A smaller product shares general kernels with others, since it would hardly repay their compiling.
FEWEST_WEIGHTS = 1 << 18

_PLACES = ("partials_at", "routes_at", "unmixed_at")  # of which only their presence is a fact
_VARYING = {"tokens", "token_tiles", "first_place", "stride", "scratch", "token_scales_at"}
_OF_TOKENS = {"columns", "type", "norm", "norm_type", "sharing", "splits", "window", "is_half_deep"}
_OF_ROUTING = {"ids", "id_bytes", "experts", "fan_out", "is_routed_ahead", "routes_at", "tile_tokens"}


def is_worth_facts(weights: int) -> bool:
    return weights >= FEWEST_WEIGHTS


def with_facts(plan: Plan) -> Plan:
    """The kernels before the product's own get only the facts about tokens, so that other products share them."""
    problem = plan.problem
    if not problem.dtypes or not is_worth_facts(_weights(problem)):
        return plan
    own = [_facts(plan, segment) for segment in range(len(plan.members))]
    common = {name: value for name, value in own[0].items() if all(other[name] == value for other in own)}
    early = _OF_TOKENS | (_OF_ROUTING if problem.experts else set())
    at = plan.launches.index(own_launch(plan))
    launches = [_knowing(launch, {name: common[name] for name in early & set(common)}) for launch in plan.launches[:at]]
    launches += [_knowing(plan.launches[at], common)]
    launches += [_knowing(launch, own[launch.segment]) for launch in plan.launches[at + 1 :]]
    return replace(plan, launches=tuple(launches))


def knowing_members(launch: Launch, arguments: Any, names: Iterable[str]) -> Launch:
    """With these members of its struct as facts. Of a pointer, the fact is whether it is null."""
    pointers = {member.name for member in launch.kernel.argument.members if isinstance(member.type, Address)}
    values = {name: getattr(arguments, name) for name in names}
    return _knowing(launch, {name: _presence(value) if name in pointers else value for name, value in values.items()})


def _knowing(launch: Launch, facts: Mapping[str, int | None]) -> Launch:
    known = tuple(Fact(name, None if value is None else int(value)) for name, value in sorted(facts.items()))
    return launch._replace(kernel=replace(launch.kernel, facts=known))


def _presence(is_present: object) -> int | None:
    return None if is_present else 0


def _weights(problem: Problem) -> int:
    return sum(segment.rows for segment in problem.segments) * problem.columns * max(1, problem.experts)


def _facts(plan: Plan, segment: int) -> dict[str, int | None]:
    problem, members = plan.problem, plan.members[segment]
    facts: dict[str, int | None] = {"in_cluster": 0, "is_half_deep": 0, **members_given(problem, segment), **members}
    facts |= {name: _presence(name in problem.operands) for name in OPERANDS.keys() - {"x", "y"}}
    facts |= {name: _presence(members.get(name)) for name in _PLACES}
    varying = _VARYING | ({"shares"} if problem.experts and takes_panels(plan) else set())
    return {name: value for name, value in facts.items() if name not in varying}
