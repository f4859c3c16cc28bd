"""Time the launch variants on this GPU, and keep those that beat the rules."""

import argparse
from collections.abc import Iterator

from qgen.cli import options
from qgen.cli.terminal import print_table, say, shape_text, tracked
from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.gguf.file import GgufFile
from qgen.models.launches import Products, launches_of, plain_products
from qgen.runtime.cuda.backend import CudaBackend
from qgen.runtime.cuda.gpus import typical_gpu
from qgen.runtime.cuda.step.tuning import Tuned, tune_span
from qgen.runtime.device import Device
from qgen.runtime.devices import is_vulkan, open_device
from qgen.runtime.problem import Problem
from qgen.runtime.tuning.tables import Section, section_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="*", metavar=options.SOURCES, help="default: all built-in formats")
    shape_help = "ROWSxCOLUMNS,... for formats; a model brings its own (default: 4096x14336,14336x4096)"
    parser.add_argument("--shape", type=options.shapes, default="4096x14336,14336x4096", help=shape_help)
    options.add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    products, fused_models = list[Problem](), list[GgufFile]()
    for source in options.open_sources(arguments.sources):
        if isinstance(source, Format):
            products += [Problem(source, rows, columns, tokens=1) for rows, columns in arguments.shape]
            continue
        matrices = options.matrices_of(source)
        if is_vulkan(arguments.device):
            products += [problem for problem in plain_products(matrices) if not problem.experts]
        elif isinstance(launches := launches_of(source, typical_gpu("sm_90a")), Products):
            say(f"The fused step cannot run {source.paths[0]}, so each matrix is tuned alone: {launches.reason}")
            products += [problem for problem in launches.problems if not problem.experts]
        else:
            fused_models.append(source)
    for problem in products:
        problem.format.row_bytes(problem.columns)
    device = open_device(arguments.device, arguments.arch)
    if device.is_emulated:
        raise Error("only a GPU can be timed")
    tuner = device.tuner()
    tuner.tables.read(tuner.path)  # a damaged table is refused before any time is spent
    gains: dict[Section, dict[range, str]] = {}
    products = list({section_of(one): one for one in products}.values())  # a table knows no dtypes and no biases
    for span, (problem, tokens, result) in _results(device, products, fused_models):
        tuner.store(problem, tokens, result.variant)
        gains.setdefault(section_of(problem), {})[span] = f"{result.gain:.1%}" if result.variant else "-"
    share = " In the fused step it is a share of whole layers." * bool(fused_models)
    say(f"The time saved over the rules, by the number of tokens.{share}\n")
    rows = [
        (name, shape_text(shape), *(own.get(span, "") for span in tuner.spans)) for (name, *shape), own in gains.items()
    ]
    print_table(("product", "shape", *(str(span[-1]) for span in tuner.spans)), rows)
    say(f"\nWritten to {tuner.path}")


def _results(device: Device, products: list[Problem], models: list[GgufFile]) -> Iterator[tuple[range, Tuned]]:
    for problem in tracked(products, "Tuning"):
        yield from (
            (span, Tuned(problem, span, result)) for span, result in device.tuner().tune(device, problem).items()
        )
    for file in models:
        assert isinstance(device, CudaBackend)
        yield from _fused_results(device, file)


def _fused_results(device: CudaBackend, file: GgufFile) -> Iterator[tuple[range, Tuned]]:
    from qgen.models.generation.engines import engine_of
    from qgen.models.loading import build_model

    model = build_model(file, device.name, None, packed=True)
    if isinstance(engine := engine_of(model), str):
        raise Error(f"the fused step cannot run {file.paths[0]}, since {engine}")
    with engine.place.current():
        for span in tracked(device.tuner().spans, "Tuning"):
            yield from ((span, tuned) for tuned in tune_span(device, engine.transformer, engine.place.allocate, span))
