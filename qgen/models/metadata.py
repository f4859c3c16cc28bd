"""Reads a model's metadata, and refuses by its key a value that cannot be used."""

import math
from typing import Any, TypeVar

from qgen.codegen.errors import Error
from qgen.codegen.language.expressions import Array
from qgen.gguf.file import GgufFile

T = TypeVar("T", bool, int, float, str)

_TYPE_NAMES = {bool: "true or false", int: "an integer", float: "a finite number", str: "text"}


class Metadata:
    """The keys of a file that start with `prefix`. Methods take the rest of a key."""

    def __init__(self, file: GgufFile, prefix: str = "") -> None:
        self.file, self.path, self._values, self._prefix = file, file.paths[0], file.metadata, prefix

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._values

    def get(self, key: str, kind: type[T]) -> T | None:
        """The value, or None if the file has none. A list with the same value for every layer counts as that value."""
        value = self._values.get(self._prefix + key)
        if isinstance(value, list) and value and kind is int:
            if value.count(value[0]) != len(value):
                raise self.refusal(key, "qgen loads only models whose layers are all alike")
            value = value[0]
        if value is not None and not _is_of(kind, value):
            raise self.refusal(key, f"it must be {_TYPE_NAMES[kind]}")
        return None if value is None else kind(value)

    def value(self, key: str, default: T) -> T:
        found = self.get(key, type(default))
        return default if found is None else found

    def items(self, key: str, kind: type[T]) -> list[T]:
        """The items of a list, or none if the file has no such key."""
        values = self._values.get(self._prefix + key, [])
        if not isinstance(values, list) or not set(map(type, values)) <= ({int, float} if kind is float else {kind}):
            raise self.refusal(key, f"it must be a list, and each item {_TYPE_NAMES[kind]}")
        return values

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(self._prefix + key), list)

    def for_each_layer(self, key: str, layers: int) -> list[int]:
        """The integers or flags of the first layers. A single positive integer stands for all."""
        if not self.is_list(key):
            return [self.size(key)] * layers
        values: list[int] = self._values[self._prefix + key]
        if len(values) < layers or not set(map(type, values)) <= {int, bool}:
            raise self.refusal(key, f"it must have an integer or a flag for each of the {layers} layers")
        return values[:layers]

    def tensor(self, name: str, count: int) -> Array:
        """Some settings are stored as a tensor of positive numbers. Its name has no prefix."""
        if self.file[name].shape != (count,) or not ((values := self.file[name].dequantize()) > 0).all():
            raise Error(f"{self.path} is damaged: its {name} must be {count} positive numbers")
        return values

    def size(self, key: str, default: int | None = None) -> int:
        """A positive integer. As in llama.cpp, a zero stands for the default, if there is one."""
        if not (value := self.get(key, int) or default):
            raise self.refusal(key, "the model needs it, as a positive integer")
        if not 0 < value < 1 << 32:
            raise self.refusal(key, "it must be a positive integer of 32 bits")
        return value

    def amount(self, key: str, default: float | None = None) -> float:
        """A number that is not negative. A zero stands for the default, if there is one."""
        value = self.get(key, float)
        if default is not None:
            value = value or default
        if value is None or value < 0:
            raise self.refusal(key, "the model needs it, as a number that is not negative")
        return value

    def expect(self, key: str, *supported: object) -> None:
        """Refuses the file if it gives the key any other value."""
        if self._values.get(self._prefix + key, supported[0]) not in supported:
            raise self.refusal(key, f"qgen supports only {' or '.join(map(repr, supported))}")

    def refusal(self, key: str, reason: str) -> Error:
        key = self._prefix + key
        found = f"{key} = {self._values[key]!r:.60}" if key in self._values else f"no {key}"
        return Error(f"{self.path} has {found}; {reason}")


def _is_of(kind: type, value: Any) -> bool:
    if kind is float:
        return type(value) in (int, float) and math.isfinite(value)
    return type(value) is kind
