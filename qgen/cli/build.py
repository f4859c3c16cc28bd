"""Write the formats' CUDA source, and compile it into the cache."""

import argparse
from pathlib import Path

from qgen.cli.terminal import in_parallel, print_table, say, size_text
from qgen.codegen.cuda import kernels, render
from qgen.codegen.cuda.decoder import decoder_for
from qgen.codegen.cuda.kernels import Kernel
from qgen.codegen.errors import Error
from qgen.codegen.format import Format, format_names, load_format
from qgen.runtime.cache import cache_folder
from qgen.runtime.compilers import CUDA_COMPILERS, cuda_compiler
from qgen.runtime.devices import open_device
from qgen.runtime.gpus import TYPICAL, Gpu, typical_gpu
from qgen.runtime.plans import Shape
from qgen.runtime.rules import plan_by_rule

_SHAPES = [Shape(4096, 14336, tokens) for tokens in (1, 2, 4, 8, 16, 32, 64, 128, 2048)]
_SHARED = (
    *(kernels.TO_TILES, kernels.TO_ROWS, kernels.GATHER, kernels.ROUTE, kernels.ADD_SPLITS, kernels.PREPARE_F16),
    *map(kernels.prepare_int8, (16, 32)),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("formats", nargs="*", metavar="FORMAT|FILE.quant", help="default: all built-in formats")
    arch_help = f"any of {', '.join(TYPICAL)} (default: this machine's GPU, or sm_90a without one)"
    parser.add_argument("--arch", nargs="+", action="extend", help=arch_help)
    parser.add_argument("--compiler", choices=CUDA_COMPILERS, help="default: pycuda if it is installed")
    parser.add_argument("--out", type=Path, default=Path("generated"), metavar="DIR", help="default: generated")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="write and compile nothing; fail if DIR is stale")
    mode.add_argument("--source-only", action="store_true", help="compile nothing")


def run(arguments: argparse.Namespace) -> None:
    formats = [load_format(name) for name in dict.fromkeys(arguments.formats or format_names())]
    if len({fmt.name for fmt in formats}) < len(set(formats)):
        raise Error("two of the formats have the same name, and would be written to the same folder")
    gpus = [typical_gpu(arch) for arch in dict.fromkeys(arguments.arch)] if arguments.arch else [_own_gpu()]
    sources = {arguments.out / path: text for path, text in source_files(formats, gpus).items()}
    stale = [path for path, text in sources.items() if not path.is_file() or path.read_bytes() != text.encode()]
    if arguments.check and stale:
        raise Error(f"{len(stale)} files are stale or missing, such as {stale[0]}; run `qgen build`")
    for path in stale:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(sources[path].encode())
    if not arguments.check and not arguments.source_only:
        _compile(formats, gpus, arguments.compiler)
    say(f"{arguments.out}: {len(sources)} source files, " + (f"{len(stale)} written" if stale else "up to date"))


def source_files(formats: list[Format], gpus: list[Gpu]) -> dict[Path, str]:
    files = {Path("include", name): text for name, text in render.headers().items()}
    files[Path("shared.cu")] = render.kernels_source(None, _SHARED)
    for fmt in formats:
        files[Path(fmt.name, "decoder.cuh")] = render.decoder_source(fmt)
        files[Path(fmt.name, "storage.cuh")] = render.storage_source(fmt)
        files |= {Path(fmt.name, f"{gpu.arch}.cu"): render.kernels_source(fmt, usual_kernels(fmt, gpu)) for gpu in gpus}
    return files


def usual_kernels(fmt: Format, gpu: Gpu) -> list[Kernel]:
    """Those that the rules choose for a large layer. Any other is compiled when it is first used."""
    launches = [launch for shape in _SHAPES for launch in plan_by_rule(gpu, decoder_for(fmt), shape).launches]
    products = dict.fromkeys(launch.kernel for launch in launches if launch.kernel.needs_format)
    return [kernels.ROW_GAINS, kernels.DEQUANTIZE, *products]


def _own_gpu() -> Gpu:
    try:
        return open_device("cuda").gpu
    except Error:
        return typical_gpu("sm_90a")


def _compile(formats: list[Format], gpus: list[Gpu], compiler_name: str | None) -> None:
    compiler = cuda_compiler(compiler_name)
    jobs: list[tuple[Format | None, Kernel, str]] = [(None, kernel, gpu.arch) for gpu in gpus for kernel in _SHARED]
    jobs += [(fmt, kernel, gpu.arch) for fmt in formats for gpu in gpus for kernel in usual_kernels(fmt, gpu)]
    sizes: dict[Format | None, list[int]] = {}
    for job, binary in zip(jobs, in_parallel(lambda job: compiler.build(*job), jobs, "Compiling"), strict=True):
        sizes.setdefault(job[0], []).append(len(binary))
    rows = [(f.name, decoder_for(f).strategy.title, len(sizes[f]), size_text(sum(sizes[f]))) for f in formats]
    print_table(("format", "decoded by", "kernels", "code"), rows, text=(0, 1))
    say(f"\nCompiled by {compiler.name} for {', '.join(gpu.arch for gpu in gpus)}, into {cache_folder()}")
