"""The kernels that a model needs beside its products. None depends on a format."""

from qgen.codegen.step_arguments import ATTENTION, CHOICE, DENSE, TILE_PLACES
from qgen.codegen.targets.cuda.kernels import Kernel, Size

DENSE_ROWS = 8  # of a thread block
DENSE_SUMS = Size("sizeof(DenseSums)", 4 * (DENSE_ROWS + 1))
DRAW_MEMORY = Size("sizeof(DrawMemory)", 8 * 2048 + 4 * (1024 + 32 + 4))
MAX_VOCABULARY = 1 << 20  # the draw orders tokens by two digits of 10 bits
PROMPT_WARPS = 4

MULTIPLY_DENSE = Kernel("dense", "dense.cuh", "dense", argument=DENSE, registers=128, sizes=(DENSE_SUMS,))
LOOK_UP_DENSE = Kernel("look_up_dense", "dense.cuh", "look_up_dense", argument=DENSE)
ADD_RESULT = Kernel("add_result", "add_result.cuh", "add_result", threads=512, registers=64)
CHOOSE = Kernel("choose", "choose.cuh", "choose", argument=CHOICE)
DRAW = Kernel("draw", "draw.cuh", "draw", argument=CHOICE, threads=1024, sizes=(DRAW_MEMORY,))


def split_token(rotation: int) -> Kernel:
    return Kernel("split_token", "split_token.cuh", f"split_token<{rotation}>", threads=512, registers=64)


def padded_size(size: int) -> int:
    """The values of a head in a tile."""
    return -(-size // 16) * 16


def head_tile(size: int) -> Size:
    return Size(f"HeadTile<{size}>::BYTES", 2 * TILE_PLACES * padded_size(size))


def parts(size: int, rows: int) -> Size:
    """What one warp, or one split, of a step's attention has found."""
    return Size(f"4 * Parts<{size}, {rows}>::FLOATS", 4 * rows * (padded_size(size) + 4))


def step_memory(size: int, rows: int, warps: int) -> Size:
    tiles = 2 * head_tile(size).bytes
    return Size(f"StepMemory<{size}, {rows}, {warps}>::BYTES", tiles + warps * max(tiles, parts(size, rows).bytes))


def attend_step(size: int, *, rows: int, warps: int) -> Kernel:
    return Kernel(
        f"attend_step_size{size}_rows{rows}_warps{warps}",
        "attend_step.cuh",
        f"attend_step<{size}, {rows}, {warps}>",
        argument=ATTENTION,
        threads=32 * warps,
        registers=128 if warps > 4 and size <= 128 else 255,  # half a multiprocessor's, if those will do
        sizes=(head_tile(size), parts(size, rows), step_memory(size, rows, warps)),
    )


def finish_heads(size: int) -> Kernel:
    return Kernel(f"finish_heads_size{size}", "attend_prompt.cuh", f"finish_heads<{size}>", argument=ATTENTION)


def attend_prompt(size: int, *, query_tiles: int, key_tiles: int) -> Kernel:
    return Kernel(
        f"attend_prompt_size{size}_queries{query_tiles}_keys{key_tiles}",
        "attend_prompt.cuh",
        f"attend_prompt<{size}, {query_tiles}, {key_tiles}>",
        argument=ATTENTION,
        threads=32 * PROMPT_WARPS,
        registers=255 if query_tiles * size > 128 else 168,
        sizes=(head_tile(size),),
    )
