"""What the plans of all product kernels must work out: their shared memory, their registers and their numbers."""

from collections.abc import Callable, Sequence

from qgen.codegen.format import Format
from qgen.codegen.targets.cuda.kernels import Size
from qgen.codegen.targets.cuda.target import CUDA
from qgen.runtime.cuda.gpus import REGISTERS, Gpu
from qgen.runtime.cuda.plan.launches import Launch
from qgen.runtime.problem import Plan, Problem, round_up


def formats_of(problem: Problem) -> list[Format]:
    return [segment.format for segment in problem.segments]


def has_floats(problem: Problem) -> bool:
    return any(spec.codebook.is_float for spec in formats_of(problem))


def own_launch(plan: Plan) -> Launch:
    """The one that multiplies."""
    launches: Sequence[Launch] = plan.launches
    return next(launch for launch in launches if launch.kernel.format or launch.kernel.parts)


def takes_panels(plan: Plan) -> bool:
    """Whether its tokens come in panels, as for all of MMVQ and for int8 MMQ. Only MMVQ has teams."""
    return plan.int8 or "teams" in plan.members[0]


def largest(problem: Problem, size: Callable[[Format], Size]) -> int:
    """All thread blocks of a launch get the same shared memory, whatever their segment."""
    return max(size(spec).bytes for spec in formats_of(problem))


def table_bytes(problem: Problem) -> int:
    return max(CUDA.lower(spec).shared_table_bytes for spec in formats_of(problem))


def registers_for(warps: int) -> int:
    """What each thread can have if so many warps share a multiprocessor, whose four quarters each have their own."""
    return min(255, REGISTERS // (32 * round_up(warps, 4)) // 8 * 8)


def idle_to_be_alone(gpu: Gpu, shared_bytes: int) -> int:
    """The shared memory to add so that only one thread block of a kernel fits a multiprocessor.

    With dependent launch, the multiprocessors that the previous kernel leaves first would otherwise take two each,
    and others none.
    """
    return max(0, gpu.shared_bytes_for(resident=2) + 256 - shared_bytes) if gpu.has_dependent_launch else 0


def members_of(problem: Problem, tile_tokens: int, shares: list[int], **others: int) -> tuple[dict[str, int], ...]:
    """For each segment, which has so many thread blocks for a tile of tokens."""
    tiles = problem.token_tiles(tile_tokens)
    common = {"tile_tokens": tile_tokens, "token_tiles": tiles, **others}
    return tuple(common | {"shares": own, "first_place": tiles * sum(shares[:n])} for n, own in enumerate(shares))
