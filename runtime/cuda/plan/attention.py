"""The launches of the attention kernels."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from qgen.codegen.errors import Error
from qgen.codegen.step_arguments import TILE_PLACES
from qgen.codegen.targets.cuda import step_kernels
from qgen.codegen.targets.cuda.step_kernels import PROMPT_WARPS
from qgen.runtime.cuda.gpus import Gpu
from qgen.runtime.cuda.plan.launches import Launch
from qgen.runtime.problem import divide_up

_MOST_SPLITS = 32
_CLUSTER_TILES = 3  # for each warp; with more, further thread blocks gain more than a cluster's quick merge does


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int

    @property
    def rows(self) -> int:
        """The queries of one key head that a step's thread block takes together."""
        group = self.queries // self.keys
        return max(rows for rows in range(1, TILE_PLACES + 1) if group % rows == 0)


class StepAttention(NamedTuple):
    launch: Launch
    splits: int
    scratch_bytes: int


def step_attention(gpu: Gpu, heads: Heads, sequences: int, length: int) -> StepAttention:
    """`length` is the longest sequence's. Few lengths change the answer, so that few graphs are needed."""
    return _step_attention(gpu, heads, sequences, tiles=divide_up(length, TILE_PLACES))


@lru_cache(maxsize=4096)
def _step_attention(gpu: Gpu, heads: Heads, sequences: int, tiles: int) -> StepAttention:
    size, rows = heads.size, heads.rows
    groups, part_bytes = sequences * heads.queries // rows, step_kernels.parts(size, rows).bytes
    fitting = [n for n in (8, 4, 2, 1) if step_kernels.step_memory(size, rows, n).bytes <= gpu.shared_bytes_for(2)]
    warps = max(fitting, default=1)
    shared, splits = step_kernels.step_memory(size, rows, warps).bytes, 1
    while splits < _MOST_SPLITS and splits * warps < tiles and 2 * splits * groups <= gpu.multiprocessors:
        splits *= 2
    if gpu.largest_cluster > 1 and tiles <= _CLUSTER_TILES * gpu.largest_cluster * warps:
        splits = min(splits, gpu.largest_cluster)
    in_cluster = 1 < splits <= gpu.largest_cluster
    kernel = step_kernels.attend_step(size, rows=rows, warps=warps)
    shared += in_cluster * splits * part_bytes
    launch = Launch(kernel, groups * splits, 32 * warps, shared, cluster=splits if in_cluster else 1)
    return StepAttention(launch, splits, groups * splits * part_bytes)


def prompt_attention(gpu: Gpu, heads: Heads, counts: Sequence[int]) -> tuple[Launch, Launch]:
    """For pieces of so many tokens. Two tiles of queries for each warp halve the reading, if the GPU stays busy."""
    tile_bytes = step_kernels.head_tile(heads.size).bytes
    large_blocks = heads.queries * sum(counts) // (2 * PROMPT_WARPS * TILE_PLACES)
    query_tiles = 2 if heads.size <= 128 and large_blocks >= 4 * gpu.multiprocessors else 1
    for key_tiles in (4, 2) if heads.size <= 128 else (2,):
        if (shared := (PROMPT_WARPS * query_tiles + 2 * key_tiles) * tile_bytes) <= gpu.shared_bytes:
            kernel = step_kernels.attend_prompt(heads.size, query_tiles=query_tiles, key_tiles=key_tiles)
            runs = divide_up(max(counts), PROMPT_WARPS * query_tiles * TILE_PLACES)
            finishing = Launch(step_kernels.finish_heads(heads.size), grid=sum(counts), threads=128)
            return finishing, Launch(kernel, runs * len(counts) * heads.queries, kernel.threads, shared)
    raise Error(f"heads of {heads.size} values do not fit the shared memory of the {gpu.name}")
