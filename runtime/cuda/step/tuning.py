"""Tunes a model's products on the chain of launches that they are part of.

A variant that is best alone need not be best there: what counts is which two kernels fit one multiprocessor together,
and how soon the next may start.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from qgen.codegen.language.expressions import Array as HostArray
from qgen.runtime.cuda.backend import CudaBackend
from qgen.runtime.cuda.plan.mmvq import MMVQ_TOKENS
from qgen.runtime.cuda.plan.rules import plan_by_rule
from qgen.runtime.cuda.plan.table import Variant
from qgen.runtime.cuda.plan.tune import candidates
from qgen.runtime.cuda.step.batch import Batch, Sampling, step_of
from qgen.runtime.cuda.step.calls import Call, Product, Runner
from qgen.runtime.cuda.step.passes import Pass, Piece, Reading
from qgen.runtime.cuda.step.transformer import Transformer
from qgen.runtime.device import Buffer
from qgen.runtime.problem import Plan, Problem
from qgen.runtime.tuning.search import Result, best_of
from qgen.runtime.verify.checks import Mismatch, nmse

_DEPTH = 512  # of the sequences whose step is timed
_LAYERS = 8  # of the chain: enough that no weights are still in the cache when their turn comes again
_NOISE = 0.003  # of the whole chain's time
_NMSE = 0.1  # between variants, which may round differently, and so choose other experts


class Tuned(NamedTuple):
    problem: Problem
    tokens: range  # the problems' that the result stands for
    result: Result[Variant]


def tune_span(
    device: CudaBackend, model: Transformer, allocate: Callable[[int], Buffer], span: range
) -> Iterator[Tuned]:
    """Tunes the step of so many sequences, or a prompt of so many tokens, a product at a time and twice over."""
    count, rng = span[-1], np.random.default_rng(0)
    is_step = count <= MMVQ_TOKENS
    batch, prompts = (
        Batch(Runner(device), model, count if is_step else 1, allocate),
        rng.integers(model.vocabulary, size=(count, _DEPTH)),
    )
    batch.read(list(prompts[: batch.size]), room=1)
    batch.set_sampling(Sampling())
    batch.choose()
    if is_step:
        step = step_of(device.gpu, model, batch.memory, count, _DEPTH + 1)
        chain = Chain(batch, step, *step.logits())
    else:
        reading = Reading(device.gpu, model, batch.memory, [count])
        for name, array in reading.inputs([Piece(0, 0, count)], [prompts[0, :count]]).items():
            device.upload(batch.memory(name, array.nbytes), array)
        chain = Chain(batch, reading)
    options = {problem: candidates(device.gpu, problem) for problem in chain.plans}
    device.compile(plan for plans in options.values() for plan in plans.values())
    for is_last in (False, True):
        for problem, plans in options.items():
            result = best_of(plans, partial(chain.microseconds_with, problem), _NOISE)
            chain.plans[problem] = plans[result.variant]
            if is_last:
                first = (span[0] - 1) * problem.tokens // count + 1  # a token may count as several
                yield Tuned(problem, range(first, problem.tokens + 1), result)
    batch.end()


class Chain:
    """The calls of some layers, which leave the sequences as they were, and the plans chosen so far."""

    def __init__(self, batch: Batch, whole: Pass, *last: Call) -> None:
        model, self._device, self._h = batch.model, batch.device, whole.h
        self._memory = batch.memory
        layers = sorted({*range(min(_LAYERS, len(model.layers))), *model.unlike_layers})
        self._calls = [*whole.calls(layers), *last]
        problems = [call.signature.checked()[0] for call in self._calls if isinstance(call, Product)]
        self.plans = {problem: plan_by_rule(self._device.gpu, problem) for problem in problems}
        self._expected: HostArray | None = None

    def microseconds_with(self, problem: Problem, plan: Plan, rounds: int) -> float:
        runner = Runner(self._device, (self.plans | {problem: plan}).__getitem__)
        scratch = self._memory("scratch", runner.prepare(self._calls))
        return self._device.microseconds(partial(runner.run, self._calls, scratch), self._check, rounds)

    def _check(self) -> None:
        self._device.download(self._h.pointer, result := np.empty(self._h.layout.shape, np.float32))
        self._expected = result if self._expected is None else self._expected
        if not (error := nmse(result, self._expected)) < _NMSE:
            raise Mismatch(f"a variant changes the layers' result, by an NMSE of {error:.1e}")
