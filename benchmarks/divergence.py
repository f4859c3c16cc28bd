"""Sets `qgen quantize --text` against llama-quantize, by the KL divergence that llama-perplexity measures.

Both tools learn from the same text, Python's manual, and are scored on another kind, the file SCORED. llama.cpp's
programs must be on the PATH. Each result is kept in FOLDER, and is not measured again while it is there.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from statistics import geometric_mean
from typing import NamedTuple

from qgen.cli.plots import drawing
from qgen.cli.terminal import print_table, say

TOPIC_CHARACTERS = 750  # from the start of each topic, which makes about 12,000 tokens
SCORED_CHUNKS = 8


class Result(NamedTuple):
    size: int
    divergence: float


def call(*words: object) -> str:
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{words[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


class Contest:
    """The measurements on one model."""

    def __init__(self, model: Path, scored: Path, folder: Path, threads: int) -> None:
        self.model, self.folder, self.threads = model, folder / model.stem, threads
        self.text, self.imatrix, self.base = (self.folder / name for name in ("text.txt", "imatrix.gguf", "base.kld"))
        self.reading = "-c", 512, "-b", 512, "-t", threads
        if self.imatrix.exists():
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        self.text.write_text(" ".join(" ".join(topics[name].split())[:TOPIC_CHARACTERS] for name in sorted(topics)))
        (prose := self.folder / "scored.txt").write_text(" ".join(scored.read_text().split()))
        saving = "--chunks", SCORED_CHUNKS, "--kl-divergence-base", self.base
        call("llama-perplexity", "-m", model, "-f", prose, *self.reading, *saving)
        call("llama-imatrix", "-m", model, "-f", self.text, *self.reading, "--no-ppl", "-o", self.imatrix)

    def theirs(self, name: str, is_pure: bool) -> Result:
        options = "--imatrix", self.imatrix, *(("--pure", "--token-embedding-type", "f16") if is_pure else ())
        label = f"llama-{name}{'-pure' * is_pure}"
        return self._measure(label, lambda path: call("llama-quantize", *options, self.model, path, name, self.threads))

    def ours(self, name: str, is_pure: bool) -> Result:
        same_format = "--format", name, "--pure", "--tensor", "token_embd=F16"
        choice = same_format if is_pure else ("--size", self.theirs(name, is_pure).size)
        options = *choice, "--text", self.text, "--threads", self.threads
        label = f"qgen-{name}{'-pure' * is_pure}"
        return self._measure(
            label, lambda out: call(sys.executable, "-m", "qgen", "quantize", self.model, out, *options)
        )

    def _measure(self, label: str, write: Callable[[Path], str]) -> Result:
        kept, path = self.folder / f"{label}.json", self.folder / f"{label}.gguf"
        if not kept.exists():
            path.unlink(missing_ok=True)
            kept.with_suffix(".log").write_text(write(path))
            scoring = "--kl-divergence-base", self.base, "--kl-divergence"
            found = re.search(r"Mean +KLD: +(\S+)", call("llama-perplexity", "-m", path, *self.reading, *scoring))
            assert found
            kept.write_text(json.dumps(Result(path.stat().st_size, float(found[1]))))
            path.unlink()
        return Result(*json.loads(kept.read_text()))


def report(contest: Contest, names: list[str], is_pure: bool) -> None:
    pairs = [(contest.theirs(name, is_pure), contest.ours(name, is_pure)) for name in names]
    ratios = [ours.divergence / theirs.divergence for theirs, ours in pairs]
    rows = [(name, *theirs, *ours, f"{r:.2f}") for name, (theirs, ours), r in zip(names, pairs, ratios, strict=True)]
    print_table((contest.model.stem, "llama-quantize: bytes", "KL", "qgen: bytes", "KL", "ratio"), rows)
    say(f"Geometric mean of the ratios: {geometric_mean(ratios):.2f}\n")


def plot(path: Path, contests: list[Contest], mixes: list[str]) -> None:
    with drawing(path, "Files of the same size", "size in MB", "KL divergence from the F16 model") as axes:
        for colour, contest in enumerate(contests):
            for tool, measure, style in (("llama-quantize", contest.theirs, "o--"), ("qgen", contest.ours, "D-")):
                points = [(size / 1e6, divergence) for size, divergence in (measure(name, False) for name in mixes)]
                axes.plot(*zip(*points, strict=True), f"{style}C{colour}", label=f"{contest.model.stem}, {tool}")
            for name in mixes:
                size, divergence = contest.theirs(name, False)
                axes.annotate(name, (size / 1e6, divergence), xytext=(5, 3), textcoords="offset points", size=8)
        axes.margins(0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scored", type=Path, metavar="SCORED")
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    model_help = "a model in F16, and the formats to give all its layers' matrices; can be repeated"
    parser.add_argument("--model", nargs="+", action="append", required=True, metavar="WORD", help=model_help)
    parser.add_argument("--mixes", nargs="*", default=[], help="the mixes whose sizes `--size` is given")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    arguments, contests = parser.parse_args(), []
    for model, *formats in arguments.model:
        contests.append(contest := Contest(Path(model), arguments.scored, arguments.folder, arguments.threads))
        for names, is_pure in ((formats, True), (arguments.mixes, False)):
            if names:
                report(contest, names, is_pure)
    if arguments.plot:
        plot(arguments.plot, contests, arguments.mixes)


if __name__ == "__main__":
    main()
