"""Some sequences that a model reads and then continues together, with the tokens chosen on the device."""

import ctypes
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array as HostArray
from qgen.codegen.step_arguments import CHOICE, CHOSEN_STEPS, SAMPLING, SEQUENCE
from qgen.codegen.targets.cuda import step_kernels
from qgen.runtime.cuda.gpus import Gpu
from qgen.runtime.cuda.plan.attention import StepAttention, step_attention
from qgen.runtime.cuda.plan.launches import Launch
from qgen.runtime.cuda.step.cache import Cache
from qgen.runtime.cuda.step.calls import Call, Other, Runner
from qgen.runtime.cuda.step.passes import MOST_REPLAYED_TOKENS, Memory, Piece, Reading, Step, padded_counts
from qgen.runtime.cuda.step.transformer import Transformer
from qgen.runtime.device import Buffer
from qgen.runtime.problem import divide_up

PASS_TOKENS = 4096  # of prompts at once: more would gain little speed for their memory
_MOST_PIECES = 16  # of a pass
_LOGITS_A_THREAD_BLOCK = 4096


class Sampling(NamedTuple):
    """The defaults take the likeliest token."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    penalty: float = 1
    seed: int = 0
    bans: tuple[tuple[int, int], ...] = ()  # up to MAX_BANS tokens, each with the number of steps that it is banned for


class Buffers:
    """A pass's `Memory`. A buffer that is outgrown is kept, since a graph or a queued kernel may still use it."""

    def __init__(self, allocate: Callable[[int], Buffer]) -> None:
        self._allocate, self.outgrown = allocate, list[Buffer]()
        self.named: dict[str, Buffer] = {}

    def __call__(self, name: str, size: int) -> int:
        if (buffer := self.named.get(name)) is None or buffer.size < size:
            self.outgrown += [buffer] if buffer else []
            buffer = self.named[name] = self._allocate(size)
        return buffer.pointer


def ending(step: Step, memory: Memory, chosen: int, *, is_greedy: bool) -> Iterator[Call]:
    """From the last layer's result to the next tokens. `chosen` is in the host's memory."""
    count, vocabulary = step.tokens, step.model.vocabulary
    stride, splits = step.model.logits_stride, min(32, divide_up(vocabulary, _LOGITS_A_THREAD_BLOCK))
    yield from step.logits()
    arguments = CHOICE(
        logits=(logits := memory("logits", 0)),
        rests=logits + 4 * count * stride if step.logit_terms > 1 else 0,
        sampling=memory("sampling", SAMPLING.size),
        sequences=memory("sequences", 0),
        seen=memory("seen", count * stride // 8),
        tokens=memory("ids", 0),
        chosen=chosen,
        parts=memory("best", 8 * count * splits),
        counters=memory("counters", 0),
        vocabulary=vocabulary,
        stride=stride,
        splits=splits,
        is_greedy=is_greedy,
        divisor=step.model.logit_divisor,
        cap=step.model.logit_cap,
    )
    yield Other(Launch(step_kernels.CHOOSE, count * splits, 256, shared_bytes=8 * 8), arguments)
    if not is_greedy:
        yield Other(Launch(step_kernels.DRAW, count, 1024, step_kernels.DRAW_MEMORY.bytes), arguments)


def step_of(gpu: Gpu, model: Transformer, memory: Memory, sequences: int, length: int) -> Step:
    return Step(gpu, model, memory, sequences, step_attention(gpu, model.attention_heads, sequences, length))


class Batch:
    """It can be used for one text after another, which keeps its graphs. Its device must be current throughout.

    `read` the prompts, set the `sampling`, and `choose` each sequence's first token. Every `step` chooses another.
    Those calls only queue work on `stream`; `take` waits for the oldest choice that has not been taken.
    """

    def __init__(self, runner: Runner, model: Transformer, size: int, allocate: Callable[[int], Buffer]) -> None:
        self.device, self.model, self.size, self._runner, self._allocate = runner.device, model, size, runner, allocate
        self.cache, self.memory = Cache(self.device, model, size, allocate), Buffers(allocate)
        self.lengths, self.stream, self._is_greedy, self._written = [0] * size, 0, True, 0
        self._chosen = self.device.allocate_on_host(4 * size * CHOSEN_STEPS)
        self._pending: deque[tuple[int, Callable[[], None]]] = deque()
        self._graphs: dict[tuple[StepAttention, bool, bool], Callable[[int], None]] = {}
        self.memory("sequences", size * SEQUENCE.size)
        self.memory("ids", 4 * size)
        self.memory("counters", 4 * max(PASS_TOKENS, size * model.heads))
        self._short_memory, self._long_memory = self._prompt_memory(), self._prompt_memory()
        self._short_passes: dict[tuple[int, ...], tuple[Reading, Callable[[int], None]]] = {}

    def read(self, prompts: Sequence[HostArray], room: int = 0) -> None:
        """Appends at least one token to each sequence. The cache gets room for so many more."""
        ends = [length + len(prompt) for length, prompt in zip(self.lengths, prompts, strict=True)]
        self.cache.reserve(max(ends) + room, self.stream)
        starts, self.lengths = self.lengths, [end - 1 for end in ends]  # choosing a token counts the last one
        self._upload_sequences()
        self.device.fill(self.memory("counters", 0), 0, self.memory.named["counters"].size, self.stream)
        row_bytes = 4 * self.model.width
        for pieces in _pieces(starts, ends):
            ids = [prompts[n][position - starts[n] :][:count] for n, position, count in pieces]
            h = self._pass(pieces, ids)
            for (n, position, count), end in zip(pieces, accumulate(map(len, ids)), strict=True):
                if position + count == ends[n]:
                    target = self.memory("h", self.size * row_bytes) + n * row_bytes
                    self.device.copy(target, h + (end - 1) * row_bytes, row_bytes, self.stream)

    def set_sampling(self, sampling: Sampling, seen: Sequence[HostArray] = ()) -> None:
        """The repetition penalty applies to each sequence's `seen` tokens, and to its new ones."""
        self._is_greedy = not sampling.temperature
        settings = SAMPLING(
            penalty=sampling.penalty,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            least_share=sampling.min_p,
            top_k=min(sampling.top_k, self.model.vocabulary),
            seed_low=sampling.seed % (1 << 32),
            seed_high=sampling.seed >> 32,
            ban_count=len(sampling.bans),
            bans=sampling.bans,
        )
        self._upload(self.memory, "sampling", np.frombuffer(settings, np.uint8))
        if sampling.penalty != 1:
            flags = np.zeros((self.size, self.model.logits_stride), bool)
            for own, tokens in zip(flags, seen, strict=True):
                own[tokens] = True
            self._upload(self.memory, "seen", np.packbits(flags, axis=1, bitorder="little"))

    def choose(self) -> None:
        """Takes the prompts' last tokens through the last layer, and chooses the next."""
        self._replay(is_whole=False)
        self._long_memory = self._prompt_memory()

    def step(self, tokens: HostArray | None = None) -> None:
        """Appends the tokens that were last chosen, or these, and chooses the next."""
        if self.cache.reserve(max(self.lengths) + 1, self.stream):
            self._upload_sequences()
        if tokens is not None:
            self._upload(self.memory, "ids", tokens.astype(np.int32))
        self._replay(is_whole=True)

    def end(self) -> None:
        """Waits for the device, and empties the sequences."""
        self.device.synchronize(self.stream)
        self.rewind([0] * self.size)
        self.cache.clear()
        self._written, self._long_memory = 0, self._prompt_memory()
        self._short_memory.outgrown.clear()

    def rewind(self, lengths: Sequence[int]) -> None:
        """Keeps so many places of each sequence, and no choice. The next call must be `read`."""
        self.lengths = list(lengths)
        self._pending.clear()

    def take(self) -> list[int]:
        slot, wait = self._pending.popleft()
        wait()
        tokens = (ctypes.c_int32 * (self.size * CHOSEN_STEPS)).from_address(self._chosen.pointer)[slot::CHOSEN_STEPS]
        return list(tokens)

    def _prompt_memory(self) -> Buffers:
        memory = Buffers(self._allocate)
        memory.named |= {name: self.memory.named[name] for name in ("sequences", "counters")}
        return memory

    def _pass(self, pieces: Sequence[Piece], ids: Sequence[HostArray]) -> int:
        """Returns the address of its `h`."""
        counts = padded_counts([piece.length for piece in pieces])
        is_short = self.size == 1 and counts[0] <= MOST_REPLAYED_TOKENS
        memory = self._short_memory if is_short else self._long_memory
        if counts in self._short_passes:
            reading, launch = self._short_passes[counts]
        else:
            outgrown, reading = len(memory.outgrown), Reading(self.device.gpu, self.model, memory, counts)
            launch = self._prepared(reading, memory)
            if is_short:
                if len(memory.outgrown) > outgrown:  # the other graphs use those buffers
                    self._short_passes.clear()
                self._short_passes[counts] = reading, (launch := self.device.recorded(launch))
        for name, array in reading.inputs(pieces, ids).items():
            self._upload(memory, name, array)
        launch(self.stream)
        return reading.h.pointer

    def _prepared(self, reading: Reading, memory: Memory) -> Callable[[int], None]:
        """A function that launches the pass on a stream. The first compiles the step's kernels too, side by side."""
        runner, unlike = self._runner, self.model.unlike_layers
        if not self._graphs:
            step = step_of(self.device.gpu, self.model, self.memory, self.size, max(self.lengths) + 1)
            runner.prepare(
                chain(reading.calls(unlike), step.calls(unlike), ending(step, self.memory, 0, is_greedy=False))
            )
        scratch = memory("scratch", runner.prepare(reading.calls(unlike)))
        return lambda stream: runner.run(reading.calls(), scratch, stream)

    def _replay(self, *, is_whole: bool) -> None:
        if len(self._pending) == CHOSEN_STEPS:
            raise Error(f"the device keeps only {CHOSEN_STEPS} choices that have not been taken")
        attention = step_attention(self.device.gpu, self.model.attention_heads, self.size, max(self.lengths) + 1)
        if (key := (attention, self._is_greedy, is_whole)) not in self._graphs:
            step = Step(self.device.gpu, self.model, self.memory, self.size, attention)
            calls = list(step.calls() if is_whole else step.layer(len(self.model.layers) - 1))
            calls += ending(step, self.memory, self._chosen.pointer, is_greedy=self._is_greedy)
            scratch = self.memory("scratch", self._runner.prepare(calls))
            self._graphs[key] = self.device.recorded(partial(self._runner.run, calls, scratch))
        self._graphs[key](self.stream)
        self._pending.append((self._written % CHOSEN_STEPS, self.device.mark(self.stream)))
        self.lengths, self._written = [length + 1 for length in self.lengths], self._written + 1

    def _upload(self, memory: Memory, name: str, array: HostArray) -> None:
        self.device.upload(memory(name, array.nbytes), array, self.stream)

    def _upload_sequences(self) -> None:
        sequences = [
            SEQUENCE(
                cache=self.cache.start_of(n), head_bytes=self.cache.head_bytes, length=length, written=self._written
            )
            for n, length in enumerate(self.lengths)
        ]
        self._upload(self.memory, "sequences", np.frombuffer(b"".join(map(bytes, sequences)), np.uint8))


def _pieces(starts: Sequence[int], ends: Sequence[int]) -> Iterator[list[Piece]]:
    """Those of each pass."""
    pieces, free = list[Piece](), PASS_TOKENS
    for sequence, (position, end) in enumerate(zip(starts, ends, strict=True)):
        while position < end:
            pieces.append(Piece(sequence, position, count := min(end - position, free)))
            position, free = position + count, free - count
            if not free or len(pieces) == _MOST_PIECES:
                yield pieces
                pieces, free = [], PASS_TOKENS
    if pieces:
        yield pieces
