"""Describe a format or a model; with no argument, list the built-in formats."""

import argparse
import string
from itertools import groupby

from qgen.cli.options import SOURCES, open_source
from qgen.cli.show_model import show_model
from qgen.cli.terminal import print_table, say
from qgen.codegen.format import Format, format_names, load_format
from qgen.codegen.language.storage import Storage
from qgen.codegen.lowering.tile import TILE_COLUMNS, TILE_ROWS
from qgen.codegen.targets.cuda.target import CUDA

_BYTES_A_LINE = 8
FORMAT_HEADINGS = ("format", "GGUF id", "bits", "block", "decoded by")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar=SOURCES)


def run(arguments: argparse.Namespace) -> None:
    if arguments.source is None:
        print_table(FORMAT_HEADINGS, map(format_row, built_in_by_size()), text=(0, 4))
    elif isinstance(source := open_source(arguments.source), Format):
        _show_format(source)
    else:
        show_model(source)


def built_in_by_size() -> list[Format]:
    return sorted(map(load_format, format_names()), key=lambda fmt: fmt.bits_per_weight)


def format_row(fmt: Format) -> tuple[object, ...]:
    return fmt.name, fmt.id, f"{fmt.bits_per_weight:.5g}", fmt.block, CUDA.lower(fmt).strategy.title


def _show_format(fmt: Format) -> None:
    decoder = CUDA.lower(fmt)
    say(
        fmt.name
        + (f" (GGUF type {fmt.id})" if fmt.id is not None else "")
        + (f": {fmt.description}" * bool(fmt.description))
    )
    header = f", after a header of {fmt.header.size} bytes in each row" if fmt.header.size else ""
    say(f"\n{fmt.bits_per_weight:.5g} bits a weight: {fmt.block} weights in {fmt.storage.size} bytes{header}.")
    tile_bits = 8 * decoder.tile.size / (TILE_ROWS * TILE_COLUMNS)
    say(f"On the GPU: {tile_bits:.5g} bits a weight; {decoder.strategy.title}.\n")
    for name, expr in (("scale ", fmt.scale), ("offset", fmt.offset), ("level ", fmt.level)):
        if expr:
            say(f"{name} = {expr}")
    if fmt.signs:
        say(f"signs  = {fmt.signs.field.name}" + (", and their parity for the last weight" if fmt.signs.parity else ""))
    if fmt.rotation > 1:
        say(f"Each {fmt.rotation} weights are stored rotated by a Hadamard matrix.")
    say()
    letters = _letters(fmt)
    rows = [(letters[name], name, field.type, field.per or "row") for name, field in fmt.fields.items()]
    print_table(("", "field", "type", "per"), rows, text=(0, 1, 2))
    for title, storage in (("A row's header", fmt.header), ("A block", fmt.storage)):
        if storage.size:
            say(f"\n{title}, with each byte's bit 0 first:")
            say("\n".join(_drawing(storage, letters)))


def _letters(fmt: Format) -> dict[str, str]:
    letters: dict[str, str] = {}
    for name in fmt.fields:
        letters[name] = next((c for c in name + string.ascii_letters if c not in letters.values()), "?")
    return letters


def _drawing(storage: Storage, letters: dict[str, str]) -> list[str]:
    """The lines that show each stored bit as its field's letter. Lines that repeat are drawn once."""
    bits = ["."] * (8 * storage.size)
    for name, positions in storage.positions.items():
        for position in positions.ravel().tolist():
            for bit in storage.stored_bits(position):
                bits[bit] = letters[name]
    starts = range(0, storage.size, _BYTES_A_LINE)
    cells = ["".join(bits[8 * byte : 8 * byte + 8]) for byte in range(storage.size)]
    lines = []
    for text, same in groupby(starts, lambda start: " ".join(cells[start : start + _BYTES_A_LINE])):
        first, *rest = same
        last = min((rest or [first])[-1] + _BYTES_A_LINE, storage.size) - 1
        lines.append(f"{f'{first}-{last}':>9}  {text}" + (f"  x {len(rest) + 1}" if rest else ""))
    return lines
