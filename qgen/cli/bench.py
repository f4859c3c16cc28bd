"""Time products on the GPU, after checking each result; or time how fast a model generates text."""

import argparse
import random
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from qgen.cli import options
from qgen.cli.drawn import Rates, print_worst_first
from qgen.cli.generating import bench_generate
from qgen.cli.outputs import add_force, check_outputs
from qgen.cli.plots import check_plot, drawing
from qgen.cli.terminal import print_table, say, tracked
from qgen.cli.timings import Case, Timing, read_peers, write_timings
from qgen.codegen.arguments import FLOAT_TYPES
from qgen.codegen.errors import Error
from qgen.codegen.format import Format, files_of
from qgen.codegen.language.expressions import Array
from qgen.gguf.file import GgufFile
from qgen.runtime.device import Device
from qgen.runtime.devices import open_device
from qgen.runtime.verify.bench import Rotation, Workload, synthetic_weights
from qgen.runtime.verify.draws import Draw, draw


class _Matrix(NamedTuple):
    format: Format
    rows: int
    columns: int
    experts: int
    top_k: int
    tokens: list[int]
    packed: Callable[[], Array]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="*", metavar=options.SOURCES, help="default: all built-in formats")
    add("--shape", type=options.shapes, help="ROWSxCOLUMNS,... (default: 4096x14336)")
    add("--tokens", type=options.counts, help="counts and ranges, as in 1-4,8 (default: 1,8,512)")
    add("--experts", type=options.positive, default=0, metavar="N", help="time matmul_experts on N matrices")
    add("--top-k", type=options.positive, default=1, metavar="K", help="the experts that a token picks (default: 1)")
    add("--dtype", choices=FLOAT_TYPES, help="of the input and the output (default: float32; with --draw, bfloat16)")
    add("--draw", type=options.positive, metavar="N", help="time N shapes of real models, and list the worst first")
    add("--seed", type=int, help="for --draw (default: a new one)")
    add("--batch-invariant", action="store_true", help="time the kernels of batch_invariant=True")
    add("--against", type=Path, metavar="TABLE.tsv", help="show the speed-up over the best times in this file")
    add("--tsv", type=Path, metavar="OUT", help="write the times in the columns that --against reads")
    add("--plot", type=Path, metavar="OUT.png", help="draw time against tokens")
    add("--generate", action="store_true", help="time a model's generate(), in tokens a second")
    counts_help = "for --generate: counts and ranges of"
    add("--sequences", type=options.counts, metavar="N", help=f"{counts_help} sequences at once (default: 1)")
    add("--depth", type=options.counts, metavar="N", help=f"{counts_help} tokens in a prompt (default: 512)")
    add_force(parser)
    options.add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.generate:
        _refuse_options_of_products(arguments)
        bench_generate(arguments.sources, arguments.sequences or [1], arguments.depth or [512], arguments.device)
        return
    if arguments.sequences or arguments.depth:
        raise Error("--sequences and --depth need --generate")
    sources = options.open_sources(arguments.sources)
    if arguments.seed is not None and not arguments.draw:
        raise Error("--seed needs --draw")
    seed = random.randrange(10**6) if arguments.seed is None else arguments.seed
    draws = _draws(sources, seed, arguments) if arguments.draw else []
    matrices = [_drawn(one, arguments.tokens) for one in draws] or list(_matrices(sources, arguments))
    arguments.dtype = arguments.dtype or ("bfloat16" if draws else "float32")
    if arguments.top_k > 1 and not any(matrix.experts for matrix in matrices):
        raise Error("--top-k needs --experts")
    peers = read_peers(arguments.against) if arguments.against else {}
    inputs = [arguments.against]
    for name, source in zip(dict.fromkeys(arguments.sources), sources, strict=False):
        inputs += source.paths if isinstance(source, GgufFile) else files_of(name)
    check_outputs((arguments.tsv, arguments.plot), inputs, arguments.force)
    if arguments.plot:
        check_plot(arguments.plot)
    device = open_device(arguments.device, arguments.arch)
    rates = Rates.of(device) if draws else None
    timings = [timing for matrix in tracked(matrices, "Timing") for timing in _time(matrix, device, arguments, peers)]
    if rates:
        parts = [one.shape.part for one, matrix in zip(draws, matrices, strict=True) for _ in matrix.tokens]
        print_worst_first(timings, parts, rates)
        say(f"The seed was {seed}.")
    else:
        _print(timings)
    say(f"\nOn {device.description}; {arguments.dtype} in and out.")
    if arguments.tsv:
        write_timings(arguments.tsv, timings)
    if arguments.plot:
        _plot(arguments.plot, timings, str(device))


def _refuse_options_of_products(arguments: argparse.Namespace) -> None:
    add_arguments(parser := argparse.ArgumentParser())
    for name, default in vars(parser.parse_args([])).items():
        if name not in ("sources", "generate", "sequences", "depth", "device") and getattr(arguments, name) != default:
            raise Error(f"--{name.replace('_', '-')} is for timing products, and does not apply with --generate")


def _draws(sources: list[Format | GgufFile], seed: int, arguments: argparse.Namespace) -> list[Draw]:
    formats = [source for source in sources if isinstance(source, Format)]
    given = arguments.shape, arguments.experts, arguments.top_k > 1, arguments.against, arguments.plot
    if len(formats) < len(sources) or any(given):
        raise Error(
            "--draw chooses its own shapes, so it takes no model, --shape, --experts, --top-k, --against or --plot"
        )
    return draw(arguments.draw, seed, formats)


def _drawn(one: Draw, tokens: list[int] | None) -> _Matrix:
    _, rows, columns, experts, top_k = one.shape
    packed = partial(synthetic_weights, one.format, rows, columns, experts)
    return _Matrix(one.format, rows, columns, experts, top_k, tokens or one.tokens, packed)


def _matrices(sources: list[Format | GgufFile], arguments: argparse.Namespace) -> Iterator[_Matrix]:
    """The matrices to time. A model gives one tensor of each format and shape."""
    batches = arguments.top_k, arguments.tokens or [1, 8, 512]
    for source in sources:
        if isinstance(source, Format):
            for rows, columns in arguments.shape or [(4096, 14336)]:
                source.row_bytes(columns)
                size = rows, columns, arguments.experts
                yield _Matrix(source, *size, *batches, partial(synthetic_weights, source, *size))
            continue
        for (fmt, shape), tensor in {(fmt, t.shape): t for t, fmt in options.matrices_of(source)}.items():
            if len(shape) <= 3:
                yield _Matrix(fmt, shape[-2], shape[-1], sum(shape[:-2]), *batches, tensor.packed.view)


def _time(matrix: _Matrix, device: Device, arguments: argparse.Namespace, peers: dict[Case, float]) -> Iterator[Timing]:
    fmt, rows, columns, experts, top_k, counts, packed = matrix
    top_k = top_k if experts else 1
    rotation, floor_us = Rotation(fmt, packed(), device, arguments.dtype, top_k), 0.0
    plans = [device.plan(rotation.problem(n)._replace(invariant=arguments.batch_invariant)) for n in counts]
    device.compile(plans)
    for tokens, plan in zip(counts, plans, strict=True):
        workload, case = Workload(rotation, tokens), Case(fmt.name, rows, columns, experts, experts and top_k, tokens)
        if not arguments.draw and (experts or not floor_us):
            floor_us = workload.floor()
        peer_us = peers.get(case._replace(format=fmt.name.upper()))
        yield Timing(case, workload.time(plan), floor_us, workload.bytes_read, peer_us)


def _print(timings: list[Timing]) -> None:
    compared = any(timing.peer_us for timing in timings)
    rows = []
    for timing in timings:
        case, us = timing.case, timing.us
        rates = (
            f"{timing.bytes_read / us / 1e3:.0f}",
            f"{case.operations / us / 1e6:.1f}",
            f"{timing.floor_us / us:.0%}",
        )
        speed_up = [f"{timing.speed_up:.2f}" if timing.speed_up else "-"] * compared
        rows.append((case.format, case.size, case.tokens, f"{us:.1f}", *rates, *speed_up))
    print_table(("format", "shape", "tokens", "us", "GB/s", "TFLOPS", "of floor", *["speed-up"] * compared), rows)
    groups = _by_tokens(timings)
    if compared and any(len(group) > 1 for group in groups.values()):
        say("\nGeometric means over the cases that have a peer:\n")
        print_table(("tokens", "cases", "us", "speed-up", "lowest", ""), map(_summary, groups.values()), text=(5,))


def _by_tokens(timings: list[Timing]) -> dict[int, list[Timing]]:
    """Groups the timings by their tokens. If any has a time of a peer, those without one are left out."""
    groups: dict[int, list[Timing]] = {}
    for timing in [timing for timing in timings if timing.peer_us] or timings:
        groups.setdefault(timing.case.tokens, []).append(timing)
    return dict(sorted(groups.items()))


def _summary(group: list[Timing]) -> tuple[object, ...]:
    lowest = min(group, key=lambda timing: timing.speed_up or 0)
    us, speed_up = geometric_mean(t.us for t in group), geometric_mean(t.speed_up for t in group if t.speed_up)
    return lowest.case.tokens, len(group), f"{us:.1f}", f"{speed_up:.2f}", f"{lowest.speed_up:.2f}", lowest.case.format


def _plot(path: Path, timings: list[Timing], gpu_name: str) -> None:
    groups = _by_tokens(timings)
    cases = {(timing.case.format, timing.case.size) for group in groups.values() for timing in group}
    names, sizes = ({case[i] for case in cases} for i in range(2))
    what = min(names) if len(names) == 1 else f"Geometric mean of {len(names)} formats"
    title = f"{what}, {min(sizes) if len(sizes) == 1 else f'{len(sizes)} shapes'}, {gpu_name}"
    with drawing(path, title, "tokens", "microseconds a product") as axes:
        lines = (
            ("peer_us", "fastest peer", "s-", "C1"),
            ("us", "qgen", "o-", "C0"),
            ("floor_us", "reading the weights", "--", "gray"),
        )
        for field, label, style, colour in lines:
            if all(getattr(group[0], field) for group in groups.values()):
                means = [geometric_mean(getattr(timing, field) for timing in group) for group in groups.values()]
                axes.plot(list(groups), means, style, color=colour, label=label)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
