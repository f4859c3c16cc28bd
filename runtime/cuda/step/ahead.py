"""The kernels that a model will launch, known from its shapes and formats alone, so that they can be compiled ahead."""

from collections.abc import Iterable
from functools import cache, partial

from qgen.codegen.format import Format
from qgen.codegen.targets.cuda import kernels
from qgen.codegen.targets.cuda.kernels import Kernel
from qgen.runtime.cuda.gpus import Gpu
from qgen.runtime.cuda.plan.rules import plan_for
from qgen.runtime.cuda.plan.variants import MMVQ_TOKENS
from qgen.runtime.cuda.step import batch
from qgen.runtime.cuda.step.calls import kernels_of
from qgen.runtime.cuda.step.passes import Piece, Reading
from qgen.runtime.cuda.step.transformer import Transformer
from qgen.runtime.problem import Problem

_DEPTHS = [1 << power for power in range(21)]  # of the sequences, which decides how attention is launched


def _no_memory(name: str, size: int) -> int:
    return 0


def loading_kernels(formats: Iterable[Format]) -> list[Kernel]:
    return [kernels.TO_TILES, *map(kernels.row_gains, dict.fromkeys(formats))]


def writing_kernels(
    gpu: Gpu, model: Transformer, sequences: int, depths: Iterable[int], *, is_greedy: bool
) -> list[Kernel]:
    """Those of a step, and of choosing its tokens."""
    steps = [batch.step_of(gpu, model, _no_memory, sequences, depth) for depth in depths]
    calls = [call for step in steps for call in step.calls(model.unlike_layers)]
    calls += batch.ending(steps[0], _no_memory, chosen=0, is_greedy=is_greedy)
    return kernels_of(calls, cache(partial(plan_for, gpu)))


def reading_kernels(gpu: Gpu, model: Transformer, tokens: int) -> list[Kernel]:
    """Those that take a prompt of so many tokens through the layers."""
    passes = {min(batch.PASS_TOKENS, tokens - first) for first in range(0, tokens, batch.PASS_TOKENS)}
    readings = [Reading(gpu, model, _no_memory, [Piece(sequence=0, position=0, length=count)]) for count in passes]
    calls = (call for reading in readings for call in reading.calls(model.unlike_layers))
    return kernels_of(calls, cache(partial(plan_for, gpu)))


def generating_kernels(gpu: Gpu, model: Transformer) -> list[Kernel]:
    """For prompts of any length, and steps of 1 to 16 sequences. Drawing a token starts as the greedy choice does."""
    lists = [writing_kernels(gpu, model, count, _DEPTHS, is_greedy=False) for count in range(1, MMVQ_TOKENS + 1)]
    lists += [reading_kernels(gpu, model, tokens) for tokens in range(1, batch.PASS_TOKENS + 1)]
    return list(dict.fromkeys(kernel for found in lists for kernel in found))


def product_kernels(gpu: Gpu, products: Iterable[Problem]) -> list[Kernel]:
    """For products that are launched one by one, with up to as many tokens as a pass has."""
    counts = range(1, batch.PASS_TOKENS + 1)
    plans = (plan_for(gpu, product._replace(tokens=n * product.top_k)) for product in products for n in counts)
    return list(dict.fromkeys(launch.kernel for plan in plans for launch in plan.launches))
