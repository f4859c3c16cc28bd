"""Tunes a product that is launched by itself, outside the fused step."""

from qgen.runtime.cuda.backend import CudaBackend
from qgen.runtime.cuda.plan.tune import Result, best_variants
from qgen.runtime.problem import Problem
from qgen.runtime.verify.bench import Rotation, synthetic_weights
from qgen.runtime.verify.gated import GatedRotation, GatedWorkload


def tune_product(device: CudaBackend, problem: Problem) -> dict[range, Result]:
    """For each of SPANS, whatever the problem's own tokens are."""
    packed = synthetic_weights(problem.format, problem.rows, problem.columns)
    if not problem.gated:
        return best_variants(device.gpu, Rotation(problem.format, packed, device))
    return best_variants(device.gpu, GatedRotation(problem.format, packed, device), GatedWorkload)
