"""Times a product together with its gate, as a feed-forward block launches it."""

import numpy as np

from qgen.codegen.format import Format
from qgen.codegen.language.expressions import Array
from qgen.runtime.arrays import Layout, kind_of
from qgen.runtime.device import Device
from qgen.runtime.launcher import Launcher
from qgen.runtime.problem import Plan, Problem
from qgen.runtime.verify.bench import ROUNDS, Rotation, Workload
from qgen.runtime.verify.checks import FEW_TOKENS_SLACK, require_close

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
    def time(self, plan: Plan, rounds: int = ROUNDS) -> float:
        pool, copies = self._rotation.pool, self._rotation.copies
        shapes = {"x": (self._tokens, 1, pool.shape[1]), "y": self._result.shape}
        layouts = {name: Layout.contiguous(shape, pool.dtype.name) for name, shape in shapes.items()}
        launcher = Launcher(self._device, plan, layouts)

        def launch(n: int, stream: int) -> None:
            up, gate = (copies[(2 * n + side) % len(copies)].matrix for side in (0, 1))
            pointers = [self._x.pointer + n * self._tokens * pool.strides[0], self._y.pointer + n * self._result.nbytes]
            launcher([up], gate, pointers, stream, kind_of(pool))

        return self._time(launch, rounds, lambda: self._check(plan))

    def _check(self, plan: Plan) -> None:
        self._device.download(self._last_result, self._result)
        exact = self._rotation.exact[0]
        tokens = np.arange((self._products - 1) * self._tokens, self._products * self._tokens) % len(exact)
        found = self._result[:, 0, self._rotation.checked_rows]
        require_close(found, exact[tokens], plan, _SQUARED_SLACK * FEW_TOKENS_SLACK)
