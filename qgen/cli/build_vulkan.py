"""`qgen build --target vulkan`: the shaders as Slang source and as SPIR-V."""

import argparse
import warnings
from pathlib import Path

from qgen.cli import options
from qgen.cli.generated import MARK, check_names, write_generated
from qgen.cli.terminal import in_parallel, print_table, say, size_text
from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.codegen.targets.vulkan.target import VULKAN
from qgen.gguf.file import GgufFile
from qgen.models.launches import plain_products
from qgen.runtime.cache import cache_folder
from qgen.runtime.problem import Problem
from qgen.runtime.vulkan import compiler, export
from qgen.runtime.vulkan.gpus import TYPICAL, Gpu, typical_gpu
from qgen.runtime.vulkan.opening import open_vulkan


def build_vulkan(formats: list[Format], models: list[GgufFile], arguments: argparse.Namespace) -> None:
    if arguments.compiler:
        raise Error("--compiler chooses among CUDA's; the shaders are compiled by Slang")
    gpus = [typical_gpu(arch) for arch in dict.fromkeys(arguments.arch)] if arguments.arch else _own_gpus()
    large_layers = [Problem(fmt, rows=4096, columns=14336, tokens=1) for fmt in formats]
    matrices = large_layers + [problem for model in models for problem in plain_products(options.matrices_of(model))]
    plans = export.plans_of(matrices, gpus)
    written = export.plans_of(large_layers, gpus) if models and not arguments.out else plans
    check_names(written)
    files = {path: text.encode() for path, text in export.text_files(written, MARK).items()}
    if not arguments.check and not arguments.source_only:
        shaders = export.shaders_of(plans)
        codes = dict(zip(shaders, in_parallel(compiler.build, shaders, "Compiling"), strict=True))
        files |= {export.path_of(shader, ".spv"): codes[shader] for shader in export.shaders_of(written)}
        sizes = {fmt: [len(code) for shader, code in codes.items() if shader.format is fmt] for fmt in plans}
        rows = [
            (fmt.name, VULKAN.lower(fmt).strategy.title, len(own), size_text(sum(own))) for fmt, own in sizes.items()
        ]
        print_table(("format", "decoded by", "shaders", "code"), rows, text=(0, 1))
        say(
            f"\nCompiled by {compiler.compiler_name()} for {', '.join(gpu.arch for gpu in gpus)}, into {cache_folder()}"
        )
    if written:
        say(write_generated(arguments.out or Path("generated"), files, check=arguments.check, force=arguments.force))


def _own_gpus() -> list[Gpu]:
    """This machine's GPU, or without one the typical ones."""
    try:
        with warnings.catch_warnings(action="ignore"):
            device = open_vulkan(None, None)
    except Error:
        return list(TYPICAL.values())
    return list(TYPICAL.values()) if device.is_emulated else [device.gpu]
