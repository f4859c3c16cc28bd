"""Generate text from a GGUF model, or hold a conversation with it."""

import argparse
import io
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qgen.cli.options import cpu_or_cuda, positive
from qgen.cli.terminal import printable
from qgen.codegen.errors import Error
from qgen.models.hub import open_model

if TYPE_CHECKING:
    from qgen.models.conversation import Answer, Transcript

_USUAL_TURN = "Hello, what can you do?"  # stands for a conversation's first, whose kernels are compiled ahead
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a GGUF file, or one on the hub: OWNER/REPO:TYPE or OWNER/REPO/FILE.gguf")
    # With nargs="?", older Pythons would not find a prompt that follows an option.
    add("prompt", metavar="[PROMPT]", help="without one, each line of the input is a turn").required = False
    add("--system", metavar="TEXT", help="the system message")
    add("--max-tokens", type=positive, default=256, metavar="N", help="of each answer (default: 256)")
    temperature_help = "default: 0, which takes the likeliest token; or 1 with --top-p or --top-k"
    add("--temperature", type=float, metavar="T", help=temperature_help)
    add("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that together have this probability")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens; 0 means all")
    add("--seed", type=int, metavar="N", help="makes the draws repeat")
    add("--lora", type=Path, metavar="ADAPTER", help="a LoRA adapter: a PEFT folder, or a GGUF file")
    add("--raw", action="store_true", help="continue the text, even if the model has a chat template")
    add("--device", type=cpu_or_cuda, default="cuda", help="cpu, cuda or cuda:N (default: cuda)")


def run(arguments: argparse.Namespace) -> None:
    from qgen.models.starting import starting

    sampling, prompt = _sampling(arguments), arguments.prompt
    _check_text("prompt", prompt or "")
    _check_text("system message", arguments.system or "")
    file = open_model(arguments.model)
    with starting(file, arguments.device, may_fuse=not arguments.lora) as start:
        tokenizer = start.tokenizer()
        from qgen.models.conversation import Transcript
        from qgen.models.lora import add_lora, open_lora

        adapter = open_lora(arguments.lora) if arguments.lora else None
        transcript = Transcript(tokenizer, arguments.system, raw=arguments.raw)
        model = start.model(len(transcript.ids_with(_USUAL_TURN if prompt is None else prompt)))
        if adapter is not None:
            add_lora(model, adapter)
    session = _Session(model, tokenizer, transcript, arguments, sampling)
    if prompt is None:
        session.converse()
    else:
        session.answer(prompt, session.checked_ids(prompt))


def _sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings of `generate`. None applies unless it was asked for, though transformers' own top-k is 50."""
    temperature, top_p, top_k = arguments.temperature, arguments.top_p, arguments.top_k
    if temperature is None:
        temperature = 0.0 if top_p is None and top_k is None else 1.0
    if not 0 <= temperature < float("inf"):
        raise Error(f"the temperature is 0 or more, not {temperature}")
    if top_p is not None and not 0 < top_p <= 1:
        raise Error(f"--top-p is above 0 and at most 1, not {top_p}")
    if top_k is not None and top_k < 0:
        raise Error(f"--top-k is 0 or more, not {top_k}")
    if arguments.seed is not None and not 0 <= arguments.seed < 1 << 64:
        raise Error(f"--seed is from 0 to 2^64 - 1, not {arguments.seed}")
    settings = {"do_sample": True, "temperature": temperature, "top_p": top_p or 1.0, "top_k": top_k or 0}
    return settings if temperature else {}


def _check_text(what: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"the {what} is not UTF-8 text, from its character {error.start + 1} on") from None


class _Session:
    """Answers go to the standard output, and all else to the standard error."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        transcript: "Transcript",
        arguments: argparse.Namespace,
        sampling: dict[str, Any],
    ) -> None:
        import torch

        from qgen.models.conversation import Writer
        from qgen.models.generation.engines import engine_of

        self._tokenizer, self._transcript, self._most_tokens = tokenizer, transcript, arguments.max_tokens
        self._context, self._stops = model.config.max_position_embeddings, model.generation_config.eos_token_id or []
        self._is_conversation = arguments.prompt is None
        self._writer = Writer(model, remembers=self._is_conversation, pad_token_id=tokenizer.eos_token_id, **sampling)
        if arguments.seed is not None:
            torch.manual_seed(arguments.seed)
        if arguments.device != "cpu" and isinstance(reason := engine_of(model), str):
            _note(f"The model runs more slowly, without the fused step, since {reason}.")

    def converse(self) -> None:
        """On a terminal, a turn that is refused leaves the conversation as it was. In a pipe it ends the command."""
        if not self._tokenizer.chat_template:
            _note("The model has no chat template, so it continues the text to which each line is added.")
        if sys.stdin.isatty():
            _note("Ctrl-C stops an answer, and Ctrl-D leaves.")
        for line in filter(str.strip, _lines()):
            try:
                _check_text("line", line)
                ids = self.checked_ids(line)
            except Error as error:
                if not sys.stdin.isatty():
                    raise
                _note(f"qgen: {error}")
            else:
                self.answer(line, ids)

    def checked_ids(self, text: str) -> list[int]:
        ids, most = self._transcript.ids_with(text), self._context - 1
        if self._is_conversation and len(ids) > most:
            sizes = f"with this line the conversation has {len(ids)} tokens, and the model takes at most {most}"
            raise Error(f"the context is full: {sizes}")
        if not 0 < len(ids) <= most:
            raise Error(f"the prompt has {len(ids)} tokens; the model takes 1 to {most}")
        return ids

    def answer(self, text: str, ids: list[int]) -> None:
        from qgen.models.conversation import Answer

        answer = Answer(self._tokenizer, self._stops, _print_text, after=() if self._transcript.is_chat else ids)
        room = self._context - len(ids)
        with _on_ctrl_c(answer.stop if self._is_conversation else None):
            read = self._writer.write(ids, min(self._most_tokens, room), answer)
        print(flush=True)
        self._transcript.add(text, answer.text)
        limit = "the context is full" if len(answer.ids) == room else "--max-tokens ended the answer"
        ending = "" if answer.is_complete else f"; {'stopped' if answer.is_stopped else limit}"
        _note(_report(read, answer) + ending)


def _lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    can_edit = sys.stdin.isatty() and sys.stdout.isatty()
    if can_edit:
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` line editing and a history)
    with suppress(EOFError):
        while True:
            if sys.stdin.isatty() and not can_edit:
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if can_edit else "").removeprefix("\N{BYTE ORDER MARK}").removesuffix("\r")
    if sys.stdin.isatty():
        _note("")


@contextmanager
def _on_ctrl_c(stop: Callable[[], None] | None) -> Iterator[None]:
    """The first Ctrl-C calls `stop`. A second ends the command, as other signals do."""
    before = signal.getsignal(signal.SIGINT)

    def handle(*_: object) -> None:
        assert stop
        signal.signal(signal.SIGINT, before)
        stop()

    signal.signal(signal.SIGINT, handle if stop and before != signal.SIG_IGN else before)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def _print_text(text: str) -> None:
    """Spells out the control characters that could drive a terminal. Tabs, wide spaces and emoji's joiners stay."""
    print(_CONTROLS.sub(lambda control: printable(control[0]), text), end="", flush=True)


def _report(read: int, answer: "Answer") -> str:
    """The first tokens may wait for kernels to compile, so the rate leaves them out."""
    times = answer.times
    steady = times[min(3, len(times) - 2) :]
    written = f"{len(answer.ids)} written, at {(len(steady) - 1) / (steady[-1] - steady[0]):.1f} tokens a second"
    return f"{read} tokens read in {times[1] - times[0]:.2f} s; {written}"
