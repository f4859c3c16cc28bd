"""The launch of a product with plain floats."""

from typing import Any

from qgen.codegen.lowering.tile import TILE_COLUMNS
from qgen.codegen.targets.cuda.step_kernels import DENSE_ROWS, DENSE_SUMS, MULTIPLY_DENSE
from qgen.runtime.cuda.gpus import Gpu
from qgen.runtime.cuda.plan.launches import Launch
from qgen.runtime.problem import divide_up

_MOST_TILE_TOKENS = 16
_CHOOSING_BYTES = 48 << 10


def dense_launch(gpu: Gpu, arguments: Any) -> Launch:
    """Completes a Dense. Tokens share a thread block, and so its reading of the rows, only when the GPU is full."""
    shares, warps = divide_up(arguments.rows, DENSE_ROWS), min(8, divide_up(arguments.columns, TILE_COLUMNS))
    choosing_bytes = 4 * (arguments.y_stride + arguments.top_k) if arguments.top_k else 1  # for each token
    wanted = divide_up(arguments.tokens * shares, 2 * gpu.multiprocessors)
    arguments.tile_tokens = tokens = min(wanted, arguments.tokens, _MOST_TILE_TOKENS, _CHOOSING_BYTES // choosing_bytes)
    shared = tokens * max(warps * DENSE_SUMS.bytes, choosing_bytes)
    return Launch(MULTIPLY_DENSE, divide_up(arguments.tokens, tokens) * shares, 32 * warps, shared)
