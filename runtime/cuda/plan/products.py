"""Tunes a product that is launched by itself, outside the fused step."""

from qgen.runtime.cuda.backend import CudaBackend
from qgen.runtime.cuda.plan.tune import NOISE, SPANS, Result, best_of, best_variants, candidates
from qgen.runtime.problem import Problem
from qgen.runtime.verify.bench import Rotation, synthetic_weights
from qgen.runtime.verify.gated import GatedRotation, GatedWorkload


def tune_product(device: CudaBackend, problem: Problem) -> dict[range, Result]:
    """For each of SPANS, whatever the problem's own tokens are."""
    packed = synthetic_weights(problem.format, problem.rows, problem.columns)
    if not problem.gated:
        return best_variants(device.gpu, Rotation(problem.format, packed, device))
    rotation = GatedRotation(problem.format, packed, device)
    options = {span: candidates(device.gpu, rotation.problem(span[-1])) for span in SPANS}
    device.compile(plan for plans in options.values() for plan in plans.values())
    return {span: best_of(plans, GatedWorkload(rotation, span[-1]).time, NOISE) for span, plans in options.items()}
