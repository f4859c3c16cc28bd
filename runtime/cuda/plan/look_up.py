"""The launch that decodes rows."""

from qgen.codegen.targets.cuda import kernels
from qgen.codegen.targets.cuda.target import CUDA
from qgen.runtime.cuda.plan.launches import Launch
from qgen.runtime.problem import Plan, Problem, divide_up


def look_up_plan(problem: Problem) -> Plan:
    """A warp decodes one panel of 8 rows."""
    warps, table_bytes = divide_up(problem.tokens, 8) * problem.panels, CUDA.lower(problem.format).shared_table_bytes
    launch = Launch(kernels.dequantize(problem.format), grid=divide_up(warps, 8), shared_bytes=table_bytes)
    return Plan(problem, (launch,), int8=False, members=({},))
