"""The kernels that a model will launch, known from its shapes and formats alone, so that they can be compiled ahead."""

import math
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby

import numpy as np

from qgen.codegen.format import Format
from qgen.codegen.targets.cuda import kernels
from qgen.codegen.targets.cuda.kernels import Kernel
from qgen.runtime.cuda.gpus import Gpu
from qgen.runtime.cuda.plan.estimates import token_tiles
from qgen.runtime.cuda.plan.mmq import PORTABLE_TOKENS
from qgen.runtime.cuda.plan.mmvq import MMVQ_TOKENS
from qgen.runtime.cuda.plan.rules import plan_for
from qgen.runtime.cuda.plan.table import TABLES, shipped_table, table_path
from qgen.runtime.cuda.step import batch
from qgen.runtime.cuda.step.calls import kernels_of
from qgen.runtime.cuda.step.passes import Reading, padded_counts
from qgen.runtime.cuda.step.transformer import NO_ADDRESS, Transformer
from qgen.runtime.problem import Problem

_DEPTHS = [1 << power for power in range(21)]  # of the sequences, which decides how attention is launched
_TILE_STEP = np.array(math.gcd(*kernels.WGMMA_TOKENS, *PORTABLE_TOKENS))  # tokens, of which each tile has a multiple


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


def product_kernels(gpu: Gpu, products: Iterable[Problem], most_tokens: int | None = None) -> list[Kernel]:
    """For products that are launched one by one, with up to so many tokens, or else as many as a pass has."""

    def kernels_for(problem: Problem) -> list[Kernel]:
        return [launch.kernel for launch in plan_for(gpu, problem).launches]

    found: list[Kernel] = []
    for product in dict.fromkeys(products):
        for run in _runs_with_the_same_tiles(gpu, product, most_tokens or batch.PASS_TOKENS):
            first = kernels_for(run[0])
            is_uniform = len(run) == 1 or kernels_for(run[-1]) == first
            found += first if is_uniform else [kernel for problem in run for kernel in kernels_for(problem)]
    return list(dict.fromkeys(found))


def _runs_with_the_same_tiles(gpu: Gpu, product: Problem, most_tokens: int) -> Iterator[list[Problem]]:
    """The product with each number of tokens, in runs within which no tiling needs a further tile.

    In such a run every tiling's estimated time is linear in the tokens. So one that wins at both ends wins between.
    """
    sections = [*shipped_table(gpu).values(), *TABLES.read(table_path(gpu)).values()]
    tuned_edges = sorted({edge for spans in sections for span in spans for edge in (span.start, span.stop)})

    def tiles(problem: Problem) -> tuple[int, float, int]:
        few = min(problem.tokens // problem.top_k, MMVQ_TOKENS + 1)  # MMVQ has rules for single counts
        return few, float(token_tiles(problem, _TILE_STEP)), bisect(tuned_edges, problem.tokens)

    problems = (product._replace(tokens=count * product.top_k) for count in range(1, most_tokens + 1))
    return (list(run) for _, run in groupby(problems, tiles))
