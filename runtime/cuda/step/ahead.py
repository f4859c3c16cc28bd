"""The kernels that a model will launch, known from its shapes and formats alone, so that they can be compiled ahead."""

from collections.abc import Iterable, Sequence
from functools import cache, partial

from qgen.codegen.format import Format
from qgen.codegen.targets.cuda import kernels
from qgen.codegen.targets.cuda.kernels import Kernel
from qgen.runtime.cuda.gpus import Gpu
from qgen.runtime.cuda.plan.mmvq import MMVQ_TOKENS
from qgen.runtime.cuda.plan.rules import plan_for
from qgen.runtime.cuda.step import batch
from qgen.runtime.cuda.step.calls import kernels_of
from qgen.runtime.cuda.step.passes import Reading, padded_counts
from qgen.runtime.cuda.step.transformer import NO_ADDRESS, Transformer
from qgen.runtime.problem import Problem

_DEPTHS = [1 << power for power in range(21)]  # of the sequences, which decides how attention is launched


def _no_memory(name: str, size: int) -> int:
    return NO_ADDRESS


def loading_kernels(formats: Iterable[Format]) -> list[Kernel]:
    return [kernels.TO_TILES, *map(kernels.row_gains, dict.fromkeys(formats))]


def writing_kernels(gpu: Gpu, model: Transformer, sequences: int, depths: Iterable[int]) -> list[Kernel]:
    """Those of a step, and of both ways to choose its tokens: drawing starts as the greedy choice does."""
    steps = [batch.step_of(gpu, model, _no_memory, sequences, depth) for depth in depths]
    calls = [call for step in steps for call in step.calls(model.unlike_layers)]
    calls += batch.ending(steps[0], _no_memory, chosen=0, is_greedy=False)
    return kernels_of(calls, cache(partial(plan_for, gpu)))


def prompt_kernels(gpu: Gpu, model: Transformer, tokens: int) -> list[Kernel]:
    """Those that take a single prompt of so many tokens through the layers."""
    passes = {min(batch.PASS_TOKENS, tokens - first) for first in range(0, tokens, batch.PASS_TOKENS)}
    return [kernel for count in passes for kernel in _pass_kernels(gpu, model, padded_counts([count]))]


def generating_kernels(gpu: Gpu, model: Transformer) -> list[Kernel]:
    """For steps of 1 to 16 sequences, and for any prompts. A pass over several can have any number of tokens."""
    passes = {counts for n in range(1, batch.PASS_TOKENS + 1) for counts in ((n,), padded_counts([n]))}
    lists = [writing_kernels(gpu, model, count, _DEPTHS) for count in range(1, MMVQ_TOKENS + 1)]
    lists += [_pass_kernels(gpu, model, counts) for counts in sorted(passes)]
    return list(dict.fromkeys(kernel for found in lists for kernel in found))


def _pass_kernels(gpu: Gpu, model: Transformer, counts: Sequence[int]) -> list[Kernel]:
    calls = Reading(gpu, model, _no_memory, counts).calls(model.unlike_layers)
    return kernels_of(calls, cache(partial(plan_for, gpu)))


def product_kernels(gpu: Gpu, products: Iterable[Problem]) -> list[Kernel]:
    """For products that are launched one by one, with up to as many tokens as a pass has."""
    counts = range(1, batch.PASS_TOKENS + 1)
    plans = (plan_for(gpu, product._replace(tokens=n * product.top_k)) for product in products for n in counts)
    return list(dict.fromkeys(launch.kernel for plan in plans for launch in plan.launches))
