"""Which of the checks of `qgen check` a format gets.

A GPU runs every check on every format. On a CPU, compiling would take most of the time, so there only unlike formats
get all checks. The others get those of their decoder, and take turns at those of the code around it.
"""

from support import is_lavapipe, matrix, turn

from qgen.codegen import cases
from qgen.runtime.verify import checks
from qgen.runtime.verify.checks import CHECKS

STORAGE = ("repack", "dequantize", "look_up")
AROUND_THE_DECODER = ("invariance", "experts", "fusion")  # each needs MMQ kernels of its own


def run_checks(fmt, device, names=CHECKS):
    for name in names:
        CHECKS[name](fmt, device)


def run_in_turn(fmt, device):
    if is_lavapipe(device):
        run_checks(fmt, device, STORAGE)
        weights, values = matrix(fmt, 50, cases.ragged_columns(fmt), device)
        checks.product_error(weights, values, cases.gaussian_tokens(27, weights.columns), turn(fmt, (1, 27)))
    elif device.is_emulated:
        own = turn(fmt, AROUND_THE_DECODER)
        run_checks(fmt, device, [name for name in CHECKS if name == own or name not in AROUND_THE_DECODER])
    else:
        run_checks(fmt, device)
