"""Write the formats' CUDA or Vulkan source and compile it, or compile the kernels of a model."""

import argparse
from pathlib import Path

from qgen.cli import options
from qgen.cli.generated import MARK, check_names, write_generated
from qgen.cli.outputs import add_force
from qgen.cli.terminal import in_parallel, print_table, say, size_text
from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.codegen.targets.cuda import kernels, source
from qgen.codegen.targets.cuda.kernels import Kernel
from qgen.codegen.targets.cuda.target import CUDA
from qgen.gguf.file import GgufFile
from qgen.models.launches import Products, launches_of, model_kernels
from qgen.runtime.cache import cache_folder
from qgen.runtime.cuda.compilers import CUDA_COMPILERS, cuda_compiler
from qgen.runtime.cuda.gpus import TYPICAL, Gpu, typical_gpu
from qgen.runtime.cuda.plan.rules import plan_by_rule
from qgen.runtime.devices import open_cuda_backend
from qgen.runtime.problem import Problem

_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 2048)
_SHARED = (
    *(kernels.TO_TILES, kernels.TO_ROWS, kernels.GATHER, kernels.ROUTE, kernels.ADD_SPLITS, kernels.prepare_f16()),
    *(kernels.prepare_panels(kernels.Rounding(group)) for group in (16, 32)),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="*", metavar=options.SOURCES, help="default: all built-in formats")
    parser.add_argument("--target", choices=("cuda", "vulkan"), default="cuda", help="default: cuda")
    arch_help = (
        f"any of {', '.join(TYPICAL)}; for Vulkan, dots or matrices (default: this machine's GPU, if it has one)"
    )
    parser.add_argument("--arch", nargs="+", action="extend", help=arch_help)
    parser.add_argument("--compiler", choices=CUDA_COMPILERS, help="default: pycuda if its nvcc can, or else nvrtc")
    out_help = "default: generated; a model's source is written only if this is given"
    parser.add_argument("--out", type=Path, metavar="DIR", help=out_help)
    add_force(parser, "overwrite files in DIR that qgen did not write")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="write and compile nothing; fail if DIR is stale")
    mode.add_argument("--source-only", action="store_true", help="compile nothing")


def run(arguments: argparse.Namespace) -> None:
    sources = options.open_sources(arguments.sources)
    formats = [source for source in sources if isinstance(source, Format)]
    models = [source for source in sources if isinstance(source, GgufFile)]
    compiles = not arguments.check and not arguments.source_only
    if models and not compiles and not arguments.out:
        raise Error("a model has source files only with --out, so --check and --source-only need that")
    if arguments.target == "vulkan":
        from qgen.cli.build_vulkan import build_vulkan  # not at the start of every command

        return build_vulkan(formats, models, arguments)
    models_formats = [fmt for model in models for _, fmt in options.matrices_of(model)]
    gpus = [typical_gpu(arch) for arch in dict.fromkeys(arguments.arch)] if arguments.arch else [_own_gpu()]
    to_write = list(dict.fromkeys(formats + models_formats if arguments.out else formats))
    outcome = _write_source(to_write, gpus, arguments) if to_write else None
    if compiles:
        _compile(formats, models, gpus, arguments.compiler)
    if outcome:
        say(outcome)


def source_files(formats: list[Format], gpus: list[Gpu]) -> dict[Path, str]:
    files = {Path("include", name): f"// {MARK}\n{text}" for name, text in source.headers().items()}
    files[Path("shared.cu")] = source.kernels_source(_SHARED)
    for fmt in formats:
        files[Path(fmt.name, "decoder.cuh")] = source.decoder_source(fmt)
        files[Path(fmt.name, "storage.cuh")] = source.storage_source(fmt)
        files |= {Path(fmt.name, f"{gpu.arch}.cu"): source.kernels_source(usual_kernels(fmt, gpu)) for gpu in gpus}
    return files


def usual_kernels(fmt: Format, gpu: Gpu) -> list[Kernel]:
    """Those that the rules choose for a large layer. Any other is compiled when it is first used."""
    plans = [plan_by_rule(gpu, Problem(fmt, rows=4096, columns=14336, tokens=tokens)) for tokens in _TOKENS]
    products = dict.fromkeys(launch.kernel for plan in plans for launch in plan.launches)
    return [kernels.row_gains(fmt), kernels.dequantize(fmt), *(own for own in products if own not in _SHARED)]


def _write_source(formats: list[Format], gpus: list[Gpu], arguments: argparse.Namespace) -> str:
    check_names(formats)
    files = {path: text.encode() for path, text in source_files(formats, gpus).items()}
    return write_generated(arguments.out or Path("generated"), files, check=arguments.check, force=arguments.force)


def _own_gpu() -> Gpu:
    try:
        return open_cuda_backend("cuda").gpu
    except Error:
        return typical_gpu("sm_90a")


def _compile(formats: list[Format], models: list[GgufFile], gpus: list[Gpu], compiler_name: str | None) -> None:
    compiler = cuda_compiler(compiler_name, gpus)
    format_jobs = {fmt: [(kernel, gpu.arch) for gpu in gpus for kernel in usual_kernels(fmt, gpu)] for fmt in formats}
    format_rows = [(fmt.name, CUDA.lower(fmt).strategy.title, jobs) for fmt, jobs in format_jobs.items()]
    model_rows = [_model_row(model, gpus) for model in models]
    shared = [(kernel, gpu.arch) for gpu in gpus for kernel in _SHARED if formats]
    jobs = list(dict.fromkeys(shared + [job for *_, own in format_rows + model_rows for job in own]))
    sizes = dict(zip(jobs, in_parallel(lambda job: len(compiler.build(*job)), jobs, "Compiling"), strict=True))
    for headings, rows in ((("format", "decoded by"), format_rows), (("model", "runs on"), model_rows)):
        if rows:
            cells = [(name, way, len(own), size_text(sum(sizes[job] for job in own))) for name, way, own in rows]
            print_table((*headings, "kernels", "code"), cells, text=(0, 1))
            say()
    say(f"Compiled by {compiler.title} for {', '.join(gpu.arch for gpu in gpus)}, into {cache_folder()}")


def _model_row(model: GgufFile, gpus: list[Gpu]) -> tuple[str, str, list[tuple[Kernel, str]]]:
    """Its name, how it runs, and each kernel with its architecture."""
    by_gpu = {gpu: launches_of(model, gpu) for gpu in gpus}
    first = by_gpu[gpus[0]]
    way = f"single products ({first.reason})" if isinstance(first, Products) else "the fused step"
    jobs = [(kernel, gpu.arch) for gpu, launches in by_gpu.items() for kernel in model_kernels(model, launches, gpu)]
    return model.paths[0].name, way, jobs
