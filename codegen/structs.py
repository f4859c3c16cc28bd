"""Describes the structs that kernels take, so that each target can declare them and the host can fill them."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple


class Scalar(NamedTuple):
    name: str
    ctype: Any


INT, UINT32 = Scalar("int", ctypes.c_int32), Scalar("uint32_t", ctypes.c_uint32)
INT64, FLOAT = Scalar("int64_t", ctypes.c_int64), Scalar("float", ctypes.c_float)


class Enum(NamedTuple):
    name: str
    values: tuple[str, ...]  # numbered from 0
    ctype: Any = ctypes.c_int32


class Address(NamedTuple):
    """A pointer to a device's memory."""

    item: str = "uint8_t"
    is_written: bool = False
    is_constant: bool = False  # no kernel nearby writes it, so it may be read before the previous kernel has ended
    ctype: Any = ctypes.c_void_p


class Member(NamedTuple):
    name: str
    type: "Scalar | Enum | Address | Struct"
    meaning: str = ""
    length: int | None = None  # of an array


class Fact(NamedTuple):
    """What is known of a member when a kernel is compiled."""

    name: str
    value: int | None  # None stands for any value but 0


@dataclass(frozen=True, eq=False)
class Struct:
    """Calling it makes its ctypes mirror, with zeros in the members that are not named."""

    name: str
    meaning: str
    members: tuple[Member, ...]

    @cached_property
    def ctype(self) -> Any:
        fields = [(m.name, m.type.ctype * m.length if m.length else m.type.ctype) for m in self.members]
        return type(self.name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})

    @property
    def size(self) -> int:
        return ctypes.sizeof(self.ctype)

    def __call__(self, **values: Any) -> Any:
        return self.ctype(**values)

    def awaited(self, mirror: Any) -> Iterator[int]:
        """The addresses in a mirror that a kernel must not touch before the previous one has ended."""
        for name, kind, *_ in self.members:
            if isinstance(kind, Address) and not kind.is_constant and (address := getattr(mirror, name)):
                yield address


def members(kind: Scalar | Address | Struct, names: str, meaning: str = "") -> tuple[Member, ...]:
    """Several of one type. The meaning stands beside the first."""
    return tuple(Member(name, kind, "" if n else meaning) for n, name in enumerate(names.split()))
