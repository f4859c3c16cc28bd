"""Estimates of the time of MMQ's tilings, by which the rules rank them. Only their order matters.

The constants were fitted to the times of some thousands of tilings on an H200, on the shapes of real models.
Times are in microseconds. Every new number of tokens needs a plan, so all tilings are estimated at once, as arrays.
"""

from math import sqrt
from typing import NamedTuple

import numpy as np

from qgen.codegen.language.expressions import Array
from qgen.codegen.lowering.tile import TILE_COLUMNS, TILE_ROWS
from qgen.codegen.targets.cuda.target import CUDA
from qgen.runtime.cuda.gpus import Gpu
from qgen.runtime.problem import Problem

_DEVIATIONS = np.array([-1.6, -0.9, -0.4, 0, 0.4, 0.9, 1.6])  # a sample of a normal distribution
# A strategy's extra work, where that of a table is 1. Those for floats take the figures of their nearest kin.
_DECODING = {"even_steps": 0.0, "small_floats": 0, "computed": 6, "exact_floats": 6}
_MEMORY_RATE, _MULTIPROCESSOR_RATE, _PARTIALS_RATE = 4.3e6, 1.1e5, 2.5e6  # bytes a microsecond
# A cluster lies within one group of about 16 multiprocessors, so most sizes leave some unused. By size, from 0 on:
_USED_BY_CLUSTERS = np.array([132, 132, 132, 117, 120, 110, 102, 105, 120]) / 132


class Tilings(NamedTuple):
    """Each array has a value for each tiling. They mean what they mean to the classes of mmq.py."""

    tokens: Array
    warps: Array
    strips: Array  # of a warp
    teams: Array
    resident: Array
    parts: Array  # the thread blocks among which a tile's panels are split
    cluster: Array
    persistent: Array


def token_tiles(problem: Problem, tile_tokens: Array) -> Array:
    """So many are needed on average, if each token picks its experts at random."""
    if not problem.experts:
        return np.asarray(np.ceil(problem.tokens / tile_tokens))
    mean = problem.tokens / problem.experts_in_use
    spread = sqrt(mean * problem.unchosen_share)
    counts = (mean + spread * _DEVIATIONS).round().clip(1, problem.tokens / problem.top_k)
    return np.asarray(problem.experts_in_use * np.ceil(counts / tile_tokens[..., None]).mean(axis=-1))


class Estimates:
    """For one product on one GPU."""

    def __init__(self, gpu: Gpu, problem: Problem, tilings: Tilings) -> None:
        self._problem, self._tilings, decoder = problem, tilings, CUDA.lower(problem.format)
        self._tile_bytes, self._decoding = decoder.tile.size, _DECODING.get(decoder.strategy.macro, 1)
        self._own_panels = np.ceil(problem.panels / (tilings.parts * tilings.teams))
        strips = tilings.warps * tilings.strips
        row_tiles = sum(np.ceil((segment.strips << problem.gated) / strips) for segment in problem.segments)
        multiprocessors = gpu.multiprocessors * _USED_BY_CLUSTERS[tilings.parts * tilings.cluster]
        mean = token_tiles(problem, tilings.tokens) * row_tiles * tilings.parts / multiprocessors
        most = np.maximum(1, mean + 0.4) if problem.experts else np.ceil(mean - 1e-9)
        self._at_once = np.minimum(tilings.resident, most)  # thread blocks on the busiest multiprocessor
        self.rounds: Array = most / self._at_once

    def hopper(self) -> Array:
        """wgmma and the decoding share the ports of the registers, so with few tokens their times nearly add up."""
        tilings, decoding = self._tilings, 0.25 + 0.05 * self._decoding  # of a tile
        tokens, parts, teams = tilings.tokens, tilings.parts, tilings.teams * self._at_once
        warps = teams * tilings.warps / 4  # in a quarter of a multiprocessor
        issuing = warps * (decoding + 0.0025 * tokens) + 0.9 * decoding / warps
        copying = teams * (2 * tokens * TILE_COLUMNS + tilings.warps * self._tile_bytes) / _MULTIPROCESSOR_RATE
        panel = np.maximum(np.maximum(issuing, copying), warps * (0.00463 * tokens + 0.18 * decoding))

        results = tokens * tilings.warps
        ending = 0.5 + 0.3 * (tilings.teams - 1) + 0.0014 * results
        ending += tilings.cluster * (0.5 + 0.0029 * results * (1 - 1 / parts))
        starting = 1.7 * (1 - tilings.persistent)
        between = (self.rounds * ending + (self.rounds - 1) * starting) * np.maximum(1, 0.65 * self._at_once)
        return self._total(panel, between)

    def portable(self, *, int8: bool) -> Array:
        tilings = self._tilings
        tile = (
            0.2 + 0.12 * min(self._decoding, 3) + tilings.tokens * (0.014 if int8 else 0.006 + 0.0045 / tilings.strips)
        )
        panel = tile * tilings.strips * np.maximum(tilings.warps * self._at_once / 4, 1.3)
        return self._total(panel, between=self.rounds * (2 + 0.0014 * tilings.tokens * tilings.warps * tilings.strips))

    def _total(self, panel: Array, between: Array) -> Array:
        """With the reading of the weights, which overlaps with the multiplying, and with the kernels round it."""
        problem, parts = self._problem, self._tilings.parts
        matrices = problem.experts_in_use if problem.experts else 1
        reading = matrices * problem.all_strips * problem.panels * self._tile_bytes / _MEMORY_RATE
        overlapped = np.sqrt(np.hypot((self.rounds * self._own_panels * panel) ** 2, reading**2))
        adding = 1.4 + parts * (4 * problem.tokens * problem.all_strips * TILE_ROWS / _PARTIALS_RATE)
        preparing = 2.6 + 0.007 * self._own_panels
        return np.asarray(preparing + overlapped + between + adding * (parts > 1) * (1 - self._tilings.cluster))
