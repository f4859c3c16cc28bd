"""Names every shader that can be instantiated. Each takes one struct as a uniform buffer, and a Dispatch."""

from dataclasses import dataclass
from typing import NamedTuple

from qgen.codegen import arguments
from qgen.codegen.language.spec import Spec
from qgen.codegen.lowering.tile import TILE_COLUMNS
from qgen.codegen.structs import UINT32, Address, Member, Struct, members

MOST_THREADS = 512  # of a workgroup
DISPATCH = Struct(
    "Dispatch",
    "The push constants.",
    (
        Member("table", Address(is_constant=True), "the format's tables"),
        *members(UINT32, "first_x first_y", "of its workgroups, in a grid that is too large for one dispatch"),
    ),
)


class MatrixShape(NamedTuple):
    """Of a cooperative product: [m x k] times [k x n]."""

    m: int
    n: int
    k: int

    @property
    def constants(self) -> dict[str, int]:
        return {"matrix_m": self.m, "matrix_n": self.n, "matrix_k": self.k}


class TokenForm(NamedTuple):
    """How a format needs its tokens prepared. The members are the shaders' macros."""

    float_levels: bool
    hadamard: int  # the size of the rotation, or 0

    @staticmethod
    def of(spec: Spec) -> "TokenForm":
        return TokenForm(spec.codebook.is_float, spec.rotation if spec.rotation > 1 else 0)

    @property
    def constants(self) -> dict[str, int]:
        return {name: value for name, value in self._asdict().items() if value}

    @property
    def record_bytes(self) -> int:
        """Of one panel of one token: its rounded values, 8 scales and 16 sums."""
        return TILE_COLUMNS * (2 if self.float_levels else 1) + 4 * (8 + 16)


@dataclass(frozen=True)
class Shader:
    file: str  # in templates/vulkan, without its suffix
    threads: int
    constants: tuple[tuple[str, int], ...] = ()
    format: Spec | None = None
    argument: Struct = arguments.PRODUCT

    @property
    def name(self) -> str:
        """Without the sizes of its shared memory, which follow from the rest."""
        chosen = [(name, value) for name, value in self.constants if value and not name.startswith("shared")]
        settings = (f"{name}{_spelled(name, value)}" for name, value in chosen)
        return "-".join([self.file, f"threads{self.threads}", *settings])

    @property
    def definitions(self) -> dict[str, object]:
        """The macros that its file reads."""
        constants = {name.upper(): _spelled(name, value) for name, value in self.constants}
        return {"ARGUMENTS": self.argument.name, "THREADS": self.threads, **constants}


def _spelled(name: str, value: int) -> str:
    return f"{value:#x}" if name in ("elements", "word_places") else str(int(value))  # these are nibbles


def shader(file: str, threads: int, format: Spec | None = None, **constants: int) -> Shader:
    return Shader(file, threads, tuple(constants.items()), format)


TO_TILES, TO_ROWS = (Shader("repack", 256, (("to_tiles", n),), argument=arguments.REPACK) for n in (1, 0))
READ_ONLY = Shader("read_only", 256, (("pieces", 4),), argument=arguments.SPAN)
ADD_SPLITS, MIX = (shader(file, 128) for file in ("add_splits", "mix"))
ROUTE = shader("route", MOST_THREADS, most_experts=arguments.MAX_EXPERTS)


def prepare_panels(form: TokenForm) -> Shader:
    return Shader("prepare_panels", 128, tuple(form.constants.items()))


def prepare_f16(form: TokenForm, word_places: tuple[int, ...]) -> Shader:
    return Shader("prepare_f16", MOST_THREADS, (("word_places", as_nibbles(word_places)), *form.constants.items()))


def row_gains(spec: Spec) -> Shader:
    return shader("row_gains", 64, spec)


def dequantize(spec: Spec) -> Shader:
    return shader("dequantize", 64, spec)


def fragments(shape: MatrixShape, subgroup: int) -> Shader:
    return Shader("fragments", subgroup, tuple(shape.constants.items()), argument=arguments.SPAN)


def as_nibbles(numbers: tuple[int, ...]) -> int:
    return sum(number << 4 * place for place, number in enumerate(numbers))
