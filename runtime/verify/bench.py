"""Times products as a model meets them: back to back, in one graph, with weights that are never in cache."""

import copy
import math
from collections.abc import Callable

import numpy as np

from qgen.codegen import cases
from qgen.codegen.arguments import SPAN
from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.codegen.language.expressions import Array
from qgen.runtime.arrays import Layout, kind_of
from qgen.runtime.device import Buffer, Device
from qgen.runtime.launcher import Launcher, with_layouts
from qgen.runtime.problem import Plan, Problem
from qgen.runtime.verify.checks import FEW_TOKENS_SLACK, require_close, spread
from qgen.runtime.weights import Weights

ROUNDS = 5
_ROTATING_BYTES = 160e6  # of all copies of a tensor together: three times the L2 cache of the largest GPUs
_POOL = 61  # rows and tokens repeat after so many. It is prime, so that no two neighbouring tiles are alike.
_CHECKED_ROWS = 128


def synthetic_weights(fmt: Format, rows: int, columns: int, experts: int = 0) -> Array:
    fmt.row_bytes(columns)
    shape = (experts, rows) if experts else (rows,)
    return cases.ordinary_weights(fmt, _POOL, columns)[np.arange(math.prod(shape)).reshape(shape) % _POOL]


class Rotation:
    """Copies of one tensor on a GPU, which products use in turn, and the exact results of some of its rows."""

    def __init__(self, fmt: Format, packed: Array, device: Device, dtype: str = "float32", top_k: int = 1) -> None:
        if device.is_emulated:
            raise Error("only a GPU can be timed")
        self.weights, self.device = Weights(fmt, packed, device), device
        self.experts, self.top_k, rows = sum(packed.shape[:-2]), top_k, self.weights.rows
        if top_k > max(self.experts, 1):
            raise Error(f"a token cannot pick {top_k} of {self.experts} experts")
        self.matrix_bytes = rows * packed.shape[-1]
        count = min(max(int(_ROTATING_BYTES / (top_k * self.matrix_bytes)) + 1, 8), 192)
        self.copies = [self.weights, *(copy.deepcopy(self.weights) for _ in range(count - 1))]
        self.checked_rows = spread(rows, 16 if self.experts else _CHECKED_ROWS)
        values = fmt.dequantize(packed.reshape(-1, *packed.shape[-2:])[:, self.checked_rows])
        self.pool = (cases.gaussian_tokens(_POOL, self.weights.columns) / max(1, np.abs(values).max())).astype(dtype)
        self.exact = self.pool.astype(np.float64) @ values.astype(np.float64).mT  # [expert, token, row]

    def problem(self, tokens: int) -> Problem:
        sizes = self.weights.rows, self.weights.columns, tokens * self.top_k, self.experts
        operands = frozenset(self.layouts(tokens)) - {"x", "y"}
        return with_layouts(
            Problem(self.weights.format, *sizes, operands=operands, top_k=self.top_k), self.layouts(tokens)
        )

    def layouts(self, tokens: int) -> dict[str, Layout]:
        layouts = {"x": Layout.contiguous((tokens, 1, self.weights.columns), self.pool.dtype.name)}
        if self.experts:
            layouts["ids"] = Layout.contiguous((tokens, self.top_k), "int32")
        return layouts | {"y": Layout.contiguous((tokens, self.top_k, self.weights.rows), self.pool.dtype.name)}


class Workload:
    """The products of one timed graph, all with the same number of tokens. Each has its own input, ids and output."""

    _slack = FEW_TOKENS_SLACK

    def __init__(self, rotation: Rotation, tokens: int) -> None:
        self._rotation, self._device, weights = rotation, rotation.device, rotation.weights
        self._tokens, self._products = tokens, 8 if tokens >= 128 else max(len(rotation.copies), 32)
        top_k = rotation.top_k
        draws = np.random.default_rng(0).random((self._products, tokens, max(rotation.experts, 1)))
        self._ids = draws.argsort()[..., :top_k].astype(np.int32)
        self._result = np.empty((tokens, top_k, weights.rows), rotation.pool.dtype)
        with self._device:
            self._x = self._repeated(rotation.pool, self._products * tokens)
            self._y = self._device.allocate(self._products * self._result.nbytes)
            self._ids_buffer = self._device.to_device(self._ids)

    @property
    def bytes_read(self) -> float:
        """The stored bytes of the matrices that a product uses, on average."""
        used = np.mean([len(np.unique(ids)) for ids in self._ids])
        return float(used * self._rotation.matrix_bytes)

    def time(self, plan: Plan, rounds: int = ROUNDS) -> float:
        """Microseconds for one product. A wrong result is an `Error`."""
        pool, ids = self._rotation.pool, self._ids[0]
        launcher = Launcher(self._device, plan, self._rotation.layouts(self._tokens))

        def launch(n: int, stream: int) -> None:
            x, y = self._x.pointer + n * self._tokens * pool.strides[0], self._y.pointer + n * self._result.nbytes
            operands = (x, self._ids_buffer.pointer + n * ids.nbytes)[: 2 if self._rotation.experts else 1]
            weights, gate = self._matrices(n)
            launcher([weights.matrix], gate.matrix, [*operands, y], stream, kind_of(pool))

        return self._time(launch, rounds, lambda: self._check(plan))

    def floor(self) -> float:
        """Microseconds for a kernel that only reads the stored bytes."""
        copies = self._rotation.copies
        size = min(int(self.bytes_read), copies[0].nbytes) // 16 * 16
        places = copies[0].nbytes // size  # with experts, each turn reads another part

        def launch(n: int, stream: int) -> None:
            begin = copies[n % len(copies)].buffer.pointer + n // len(copies) % places * size
            self._device.read_only(SPAN(begin=begin, sink=self._y.pointer, bytes=size), stream)

        return self._time(launch, ROUNDS, lambda: None)

    def _time(self, launch: Callable[[int, int], None], rounds: int, check: Callable[[], None]) -> float:
        def record(stream: int) -> None:
            for n in range(self._products):
                launch(n, stream)

        with self._device:
            self._device.fill(self._last_result, 0xFF, self._result.nbytes)  # NaN, so that no earlier result can pass
            return self._device.microseconds(record, check, rounds) / self._products

    @property
    def _last_result(self) -> int:
        return self._y.pointer + (self._products - 1) * self._result.nbytes

    def _matrices(self, n: int) -> tuple[Weights, Weights]:
        """The weights of product n, and its gate, which only a gated plan reads."""
        copies = self._rotation.copies
        return copies[n % len(copies)], copies[0]

    def _check(self, plan: Plan) -> None:
        self._device.download(self._last_result, self._result)
        tokens = ((self._products - 1) * self._tokens + np.arange(self._tokens)) % _POOL
        exact = self._rotation.exact[self._ids[-1], tokens[:, None]]
        require_close(self._result[..., self._rotation.checked_rows], exact, plan, self._slack)

    def _repeated(self, pool: Array, count: int) -> Buffer:
        """A buffer of at least `count` tokens, in which those of the pool repeat."""
        buffer = self._device.allocate(max(count, _POOL) * pool.strides[0])
        self._device.upload(buffer.pointer, pool)
        filled = pool.nbytes
        while filled < buffer.size:
            self._device.copy(buffer.pointer + filled, buffer.pointer, min(filled, buffer.size - filled))
            filled *= 2
        return buffer
