"""Generate text from a GGUF model."""

import argparse
import re
import sys
import time
from pathlib import Path
from typing import Any

from qgen.cli.options import cpu_or_cuda, positive
from qgen.cli.terminal import printable
from qgen.codegen.errors import Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.gguf")
    add("prompt")
    add("--max-tokens", type=positive, default=256, metavar="N", help="default: 256")
    add("--temperature", type=float, default=0, metavar="T", help="default: 0, which takes the likeliest token")
    add("--raw", action="store_true", help="continue the prompt, even if the model has a chat template")
    add("--compile", action="store_true", help="use a static cache and CUDA graphs: faster, after compiling")
    add("--device", type=cpu_or_cuda, default="cuda", help="cpu, cuda or cuda:N (default: cuda)")


def run(arguments: argparse.Namespace) -> None:
    from qgen.torch import load_model, load_tokenizer

    if not 0 <= arguments.temperature < float("inf"):
        raise Error(f"the temperature is 0 or more, not {arguments.temperature}")
    try:
        arguments.prompt.encode()
    except UnicodeEncodeError as error:
        raise Error(f"the prompt is not UTF-8 text, from its character {error.start + 1} on") from None
    tokenizer = load_tokenizer(arguments.model)
    inputs = _inputs(tokenizer, arguments)
    model = load_model(arguments.model, arguments.device)
    length, context = inputs.input_ids.shape[1], model.config.max_position_embeddings
    if not 0 < length < context:
        raise Error(f"the prompt has {length} tokens; the model takes 1 to {context - 1}")
    streamer = _TimedStreamer(tokenizer, stops=model.generation_config.eos_token_id or [])
    sampling = {"do_sample": True, "temperature": arguments.temperature, "top_k": 0}  # transformers' default is 50
    model.generate(
        **inputs.to(model.device),
        **(sampling if arguments.temperature else {}),
        max_new_tokens=min(arguments.max_tokens, context - length),
        cache_implementation="static" if arguments.compile else None,
        pad_token_id=tokenizer.eos_token_id,
        streamer=streamer,
    )
    print(_report(length, streamer.times), file=sys.stderr)


def _inputs(tokenizer: Any, arguments: argparse.Namespace) -> Any:
    if arguments.raw or not tokenizer.chat_template:
        return tokenizer(arguments.prompt, return_tensors="pt")
    turn = [{"role": "user", "content": arguments.prompt}]
    try:
        return tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    except Exception as error:  # a template is a program from the file, and can fail in any way
        cause = " ".join(str(error).split()) or type(error).__name__
        raise Error(f"the chat template of {arguments.model} failed: {cause:.300}; --raw runs without it") from None


class _TimedStreamer:
    """Prints the text as it comes, and notes when the prompt and each token arrived."""

    def __init__(self, tokenizer: Any, stops: list[int]) -> None:
        from transformers import TextStreamer

        self._printer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._printer.on_finalized_text = _print_text
        self._stops = stops
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) == 1 or tokens.item() not in self._stops:
            self._printer.put(tokens)

    def end(self) -> None:
        self._printer.end()


def _print_text(text: str, stream_end: bool = False) -> None:
    """Spells out the control characters that could drive a terminal. Tabs, wide spaces and emoji's joiners stay."""
    safe = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: printable(control[0]), text)
    print(safe, end="\n" if stream_end else "", flush=True)


def _report(prompt_tokens: int, times: list[float]) -> str:
    """The first tokens wait for kernels to compile, so the rate leaves them out."""
    steady = times[min(3, len(times) - 2) :]
    written = f"{len(times) - 1} written, at {(len(steady) - 1) / (steady[-1] - steady[0]):.1f} tokens a second"
    return f"{prompt_tokens} tokens read in {times[1] - times[0]:.2f} s; {written}"
