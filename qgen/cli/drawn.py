"""`qgen bench --draw`: times drawn shapes against what the GPU could do at best, and lists the worst first."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from statistics import geometric_mean
from typing import NamedTuple

from qgen.cli.terminal import print_table, say
from qgen.cli.timings import Timing
from qgen.codegen.errors import Error
from qgen.runtime.device import Device
from qgen.runtime.verify.bench import ROUNDS

_LAUNCH_US, _CLIFF = 2, 1.05
_COPIED_BYTES, _CUBE = 1 << 30, 8192


class Rates(NamedTuple):
    """In a microsecond."""

    bytes: float  # that a large copy reads and writes
    operations: float  # of a large dense product

    @classmethod
    def of(cls, device: Device) -> "Rates":
        if device.ordinal is None:
            raise Error("--draw needs a CUDA GPU, whose dense products set the limit")
        import qgen.torch  # noqa: F401 (it says which extra is missing)
        import torch  # isort: skip

        def microseconds(work: Callable[[], object]) -> float:
            """Not in a graph, where a copy would go to the copy engine, which is a third slower."""
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(ROUNDS + 1)]  # type: ignore[no-untyped-call]
            for mark in marks:
                work()
                mark.record()
            torch.cuda.synchronize()
            return float(1000 * marks[0].elapsed_time(marks[-1]) / ROUNDS)

        with torch.cuda.device(device.ordinal):
            x, y = torch.randn(2, _CUBE, _CUBE, dtype=torch.float16, device="cuda")
            source, target = torch.randn(2, _COPIED_BYTES // 4, device="cuda")
            copying, multiplying = microseconds(lambda: target.copy_(source)), microseconds(lambda: x @ y.T)
        return cls(2 * _COPIED_BYTES / copying, 2 * _CUBE**3 / multiplying)

    def limit(self, timing: Timing) -> float:
        """Microseconds for a launch, and for the slower of reading the weights in use and of the arithmetic."""
        return _LAUNCH_US + max(timing.bytes_read / self.bytes, timing.case.operations / self.operations)


def print_worst_first(timings: Sequence[Timing], parts: Sequence[str], rates: Rates) -> None:
    """`parts` says where each timing's shape comes from."""
    ratios = [timing.us / rates.limit(timing) for timing in timings]
    rows = [
        (t.case.format, t.case.size, part, t.case.tokens, f"{t.us:.1f}", f"{rates.limit(t):.1f}", f"{ratio:.2f}")
        for ratio, t, part in sorted(zip(ratios, timings, parts, strict=True), key=lambda row: -row[0])
    ]
    print_table(("format", "shape", "from", "tokens", "us", "limit", "over the limit"), rows, text=(0, 2))
    if cliffs := sorted(_cliffs(timings), key=lambda pair: pair[1].us / pair[0].us):
        say(f"\nFewer tokens that take over {_CLIFF - 1:.0%} longer than more:\n")
        cells = [
            (a.case.format, a.case.size, a.case.tokens, f"{a.us:.1f}", b.case.tokens, f"{b.us:.1f}") for a, b in cliffs
        ]
        print_table(("format", "shape", "tokens", "us", "more tokens", "us"), cells)
    say(f"\n{geometric_mean(ratios):.2f} times the limit in the geometric mean, and {max(ratios):.2f} at worst.")
    say(f"The limit is from {rates.bytes / 1e6:.2f} TB/s and {rates.operations / 1e6:.0f} TFLOPS.")


def _cliffs(timings: Sequence[Timing]) -> Iterator[tuple[Timing, Timing]]:
    """Each timing that a larger batch of the same matrix beats, with the fastest such batch."""
    for _, same in groupby(timings, key=lambda timing: timing.case._replace(tokens=0)):
        fastest, *others = sorted(same, key=lambda timing: -timing.case.tokens)
        for fewer in others:
            if fewer.us > _CLIFF * fastest.us:
                yield fewer, fastest
            fastest = min(fastest, fewer, key=lambda timing: timing.us)
