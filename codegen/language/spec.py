"""What a checked `.quant` file says."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import numpy as np

from qgen.codegen.errors import Error
from qgen.codegen.language.codebook import Codebook
from qgen.codegen.language.expressions import Array, Expr, evaluate
from qgen.codegen.language.fields import Field
from qgen.codegen.language.storage import Storage
from qgen.codegen.language.tables import Table, arrays, float_tables


class Source(NamedTuple):
    """All that a format is read from."""

    text: str
    tables: tuple[tuple[str, str], ...]  # each table file's name in the spec, and its text


@dataclass(frozen=True)
class Signs:
    """A set bit negates its weight. With `parity`, the last weight's bit is the XOR of the stored ones."""

    field: Field
    parity: bool


def float_names(fields: Mapping[str, Field], tables: Mapping[str, Table]) -> frozenset[str]:
    return float_tables(tables) | {name for name, field in fields.items() if field.is_float}


@dataclass(frozen=True, eq=False, repr=False)
class Spec:
    """A format, in which each stored weight is scale * level + offset."""

    name: str
    description: str
    id: int | None  # the GGUF type id
    block: int  # the number of weights in a block
    fields: Mapping[str, Field]
    tables: Mapping[str, Table]
    scale: Expr
    offset: Expr | None
    level: Expr
    signs: Signs | None
    rotation: int  # so many neighbouring weights are stored rotated by a Hadamard matrix; 1 leaves them as they are
    codebook: Codebook
    header: Storage
    storage: Storage
    source: Source

    def __repr__(self) -> str:
        return f"<format {self.name}>"

    @property
    def bits_per_weight(self) -> float:
        """The stored bits for each weight, without the row's header."""
        return 8 * self.storage.size / self.block

    @property
    def gpu_bits(self) -> float:
        """About the bits that a weight takes in a tile.

        All tiles have one layout, so a field whose `per` does not divide a panel's 256 columns is stored more often.
        """
        return sum(field.bits / math.gcd(field.per or 0, 256) for field in self.fields.values())

    @property
    def float_names(self) -> frozenset[str]:
        return float_names(self.fields, self.tables)

    def fields_of(self, *exprs: Expr | None) -> list[Field]:
        names = {name for expr in exprs if expr for name in expr.names()}
        return [field for field in self.fields.values() if field.name in names]

    def group_size(self, columns: int) -> int:
        """How many neighbouring weights of a row share both their scale and their offset."""
        return math.gcd(columns, *(field.per or 0 for field in self.fields_of(self.scale, self.offset)))

    def evaluate(self, expr: Expr, values: Mapping[str, Array], xp: ModuleType = np) -> Array:
        return evaluate(expr, values, arrays(self.tables), xp=xp)

    def row_bytes(self, columns: int) -> int:
        if columns <= 0 or columns % self.block:
            raise Error(f"{self.name} needs a positive multiple of {self.block} columns, not {columns}")
        return self.header.size + columns // self.block * self.storage.size

    def columns(self, row_bytes: int) -> int:
        blocks, rest = divmod(row_bytes - self.header.size, self.storage.size)
        if rest or blocks <= 0:
            header = f"a {self.header.size}-byte header and " if self.header.size else ""
            raise Error(
                f"a {self.name} row is {header}whole blocks of {self.storage.size} bytes, not {row_bytes} bytes"
            )
        return blocks * self.block
