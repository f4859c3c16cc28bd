"""Finds, by timing them, the variants that beat the rules on a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple

from qgen.runtime.device import Device
from qgen.runtime.problem import Plan, Problem
from qgen.runtime.tuning.tables import Tables, V
from qgen.runtime.verify.bench import Rotation, Workload, synthetic_weights
from qgen.runtime.verify.gated import GatedRotation, GatedWorkload

_NOISE = 0.015


class Result(NamedTuple, Generic[V]):
    variant: V | None  # None if the rules do as well
    gain: float  # the share of the rules' time that it saves


@dataclass(frozen=True)
class Tuner(Generic[V]):
    """What tuning needs of a back end, for one GPU."""

    spans: Sequence[range]  # of tokens; each is timed at its last count
    path: Path  # of the user's table
    tables: Tables[V]
    candidates: Callable[[Problem], dict[V | None, Plan]]  # None stands for the rules' choice
    store: Callable[[Problem, range, V | None], None]

    def tune(self, device: Device, problem: Problem) -> dict[range, Result[V]]:
        """A product that is launched by itself, for each span, whatever the problem's own tokens are."""
        packed = synthetic_weights(problem.format, problem.rows, problem.columns)
        rotation = (GatedRotation if problem.gated else Rotation)(problem.format, packed, device)
        workload = GatedWorkload if problem.gated else Workload
        plans = {span: self.candidates(rotation.problem(span[-1])) for span in self.spans}
        device.compile(plan for group in plans.values() for plan in group.values())
        return {span: best_of(plans[span], workload(rotation, span[-1]).time, _NOISE) for span in self.spans}


def best_of(plans: dict[V | None, Plan], time: Callable[[Plan, int], float], noise: float) -> Result[V]:
    """One round of `time` finds the two best, and a longer measurement sets them against the rules."""
    finalists = sorted(plans, key=lambda variant: time(plans[variant], 1))[:2]
    times = {variant: time(plans[variant], 3) for variant in (None, *finalists)}
    best = min(times, key=times.__getitem__)
    gain = 1 - times[best] / times[None]
    return Result(best, gain) if gain > noise else Result(None, 0)
