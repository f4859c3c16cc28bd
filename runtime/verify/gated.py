"""Times a product together with its gate, as a feed-forward block launches it."""

import numpy as np

from qgen.codegen.format import Format
from qgen.codegen.language.expressions import Array
from qgen.runtime.device import Device
from qgen.runtime.problem import Problem
from qgen.runtime.verify.bench import Rotation, Workload
from qgen.runtime.verify.checks import FEW_TOKENS_SLACK
from qgen.runtime.weights import Weights

_SQUARED_SLACK = 4  # both factors have the same relative error, so their product has twice that, and 4 times the NMSE


class GatedRotation(Rotation):
    """One copy of the matrix is the gate of another."""

    def __init__(self, fmt: Format, packed: Array, device: Device) -> None:
        super().__init__(fmt, packed, device)
        sigmoid = (1 + np.tanh(self.exact / 2)) / 2
        self.exact = self.exact * sigmoid * self.exact

    def problem(self, tokens: int) -> Problem:
        return super().problem(tokens)._replace(activation="silu")


class GatedWorkload(Workload):
    _slack = _SQUARED_SLACK * FEW_TOKENS_SLACK

    def _matrices(self, n: int) -> tuple[Weights, Weights]:
        copies = self._rotation.copies
        return copies[2 * n % len(copies)], copies[(2 * n + 1) % len(copies)]
