"""Check the kernels against the NumPy reference, and report each format's quantizing error."""

import argparse

from qgen.cli.options import SOURCES, add_device, matrices_of, open_sources
from qgen.cli.terminal import in_parallel, print_table, say, shape_text
from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.gguf.file import GgufFile, Tensor
from qgen.runtime.device import Device
from qgen.runtime.devices import open_device
from qgen.runtime.verify.checks import CHECKS, Mismatch, tensor_errors

_TOKENS = (1, 8, 512)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="*", metavar=SOURCES, help="default: all built-in formats")
    add_device(parser, "cuda, cuda:N, vulkan, vulkan:N or emulator")


def run(arguments: argparse.Namespace) -> None:
    sources, device = open_sources(arguments.sources), open_device(arguments.device, arguments.arch)
    formats = [source for source in sources if isinstance(source, Format)]
    failures = _check_formats(formats, device) if formats else []
    if formats:
        _report_quality(formats)
    for source in sources:
        failures += _check_model(source, device) if isinstance(source, GgufFile) else []
    if failures:
        raise Error("\n  ".join([f"{len(failures)} checks failed on {device}:", *failures]))
    say(f"\nAll passed on {device.description}.")


def _check_formats(formats: list[Format], device: Device) -> list[str]:
    def outcomes(fmt: Format) -> dict[str, str]:
        failed = {}
        for name, check in CHECKS.items():
            try:
                check(fmt, device)
            except Mismatch as error:
                failed[name] = f"{fmt.name}, {name}: {error}"
        return failed

    results = list(zip(formats, in_parallel(outcomes, formats, "Checking formats"), strict=True))
    rows = [(fmt.name, *("FAILED" if name in failed else "ok" for name in CHECKS)) for fmt, failed in results]
    print_table(("format", *CHECKS), rows)
    return [failure for _, failed in results for failure in failed.values()]


def _report_quality(formats: list[Format]) -> None:
    from qgen.codegen.quantizer.quality import DEVIATION, gaussian_quality  # which loads Numba

    def row(fmt: Format) -> list[str]:
        try:
            stored, free = gaussian_quality(fmt)
        except Error as refusal:  # a format may be meant for much smaller weights
            return [fmt.name, "", "", str(refusal)]
        return [fmt.name, f"{stored:.4f}", f"{free:.4f}", f"{stored / free:.2f}"]

    rows = list(in_parallel(row, formats, "Quantizing"))
    say(f"\nRelative error on Gaussian weights with a standard deviation of {DEVIATION}:\n")
    print_table(("format", "quantized", "with free scales", "ratio"), rows)


def _check_model(model: GgufFile, device: Device) -> list[str]:
    failures = []

    def row(matrix: tuple[Tensor, Format]) -> list[str]:
        tensor, fmt = matrix
        try:
            errors = [f"{error:.1e}" for error in tensor_errors(fmt, tensor.packed, device, _TOKENS)]
        except Mismatch as error:
            failures.append(f"{tensor.name}: {error}")
            errors = ["FAILED"] * len(_TOKENS)
        return [tensor.name, fmt.name, shape_text(tensor.shape), *errors]

    rows = list(in_parallel(row, matrices_of(model), "Checking tensors"))
    print_table(("tensor", "format", "shape", *(f"NMSE at {tokens}" for tokens in _TOKENS)), rows, text=(0, 1))
    return failures + [
        f"{name}: qgen has no format for its {t.type_name}" for name, t in model.items() if not t.is_known
    ]
