"""The CUDA source of decoders and kernels. Headers include each other by their bare names, whatever their folder."""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache

from qgen.codegen import arguments, step_arguments
from qgen.codegen.language.spec import Spec
from qgen.codegen.lowering.repack import repack_for
from qgen.codegen.lowering.tile import TILE_COLUMNS, TILE_ROWS
from qgen.codegen.structs import Address, Fact, Member, Struct
from qgen.codegen.targets.cuda.kernels import WGMMA_TOKENS, Kernel
from qgen.codegen.targets.cuda.target import CUDA
from qgen.codegen.targets.printer import Printer
from qgen.codegen.targets.templates import TEMPLATES, render, with_includes

_EMULATOR = TEMPLATES / "cuda" / "emulator"


@cache
def headers() -> dict[str, str]:
    """The headers that all formats share, by file name."""
    paths = sorted(path for path in (TEMPLATES / "cuda").rglob("*.cuh") if path.parent != _EMULATOR)
    return {path.name: path.read_text("utf-8") for path in paths} | {
        "operators.cuh": render("cuda/product/operators.cuh.j2"),
        "wgmma.cuh": render("cuda/hardware/wgmma.cuh.j2", token_counts=WGMMA_TOKENS),
        **_argument_headers(arguments.PRODUCT, facts=()),
    }


def _argument_headers(argument: Struct, facts: Sequence[Fact]) -> dict[str, str]:
    """Those that declare the structs, with the facts about one of them."""
    values = dict(facts)

    def declaration(member: Member) -> str:
        is_known = member.name in values and any(member is own for own in argument.members)
        return _known(member, values[member.name]) if is_known else CUDA.declaration(member)

    given = {"TILE_ROWS": TILE_ROWS, "TILE_COLUMNS": TILE_COLUMNS, "declaration": declaration, "facts": facts}
    return {
        "arguments.cuh": render("cuda/arguments.cuh.j2", **vars(arguments), **given),
        "step_arguments.cuh": render("cuda/step_arguments.cuh.j2", **vars(step_arguments), **given),
    }


def _known(member: Member, value: int | None) -> str:
    """The declaration of a member that the kernels read as before, and that keeps its place in the struct."""
    kind = CUDA.declaration(member).removesuffix(member.name)
    if value is None:
        return f"NonZero<{kind.strip()}> {member.name}"
    if member.type is arguments.DIVISOR:
        return f"KnownDivisor<{value}> {member.name}"
    constant = "nullptr" if isinstance(member.type, Address) else f"{kind.strip()}({value})"
    return f"{kind}unread_{member.name}; static constexpr {kind}{member.name} = {constant}"


@cache
def _emulator_headers() -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in _EMULATOR.iterdir()}


@lru_cache(maxsize=256)
def decoder_source(spec: Spec, namespace: str | None = None) -> str:
    decoder, namespace = CUDA.lower(spec), namespace or f"format_{spec.name}"
    return render("cuda/decoder.cuh.j2", decoder=decoder, spell=Printer(decoder, CUDA), namespace=namespace)


def storage_source(spec: Spec) -> str:
    """For C++ programs: what the runtime otherwise works out in Python when it loads weights."""
    decoder = CUDA.lower(spec)
    values = {"spec": spec, "repack": repack_for(decoder), "row_factor": decoder.row_factor}
    return render("cuda/storage/storage.cuh.j2", **values, spell=Printer(decoder, CUDA))


def kernels_source(kernels: Iterable[Kernel]) -> str:
    """The instantiations, of one format at most."""
    kernels = list(kernels)
    decoders = ["decoder.cuh"] if any(kernel.format or kernel.parts for kernel in kernels) else []
    others = {kernel.header for kernel in kernels} | {"segments.cuh" for kernel in kernels if kernel.parts}
    return render("cuda/kernels.cu.j2", kernels=kernels, headers=decoders + sorted(others))


def whole_source(kernel: Kernel, *, emulated: bool = False) -> str:
    """One kernel with every header that it needs, ready for a compiler."""
    unused = headers() | (_emulator_headers() if emulated else {})
    if kernel.facts:
        unused |= _argument_headers(kernel.argument, kernel.facts)
    if kernel.format:
        unused["decoder.cuh"] = decoder_source(kernel.format)
    elif kernel.parts:  # two formats may have one name, so each goes by the first segment that has it
        firsts = {part.format: kernel.parts.index(part) for part in kernel.parts if part.format}
        unused["decoder.cuh"] = "".join(decoder_source(spec, f"segment_{n}") for spec, n in firsts.items())

    return with_includes(kernels_source([kernel]), unused)
