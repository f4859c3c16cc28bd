"""A model's tokens and what is special about some of them, as llama.cpp reads it from the metadata."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

from gguf import Keys, TokenType

from qgen.gguf.file import GgufFile
from qgen.models.metadata import Metadata

# What `tokenizer.ggml.model` calls the kinds of vocabulary.
SENTENCEPIECE, BYTE_PAIRS, LETTER_PAIRS = "llama", "gpt2", "gemma4"

_DEFAULT_IDS = {SENTENCEPIECE: {"unk": 0, "bos": 1, "eos": 2}, BYTE_PAIRS: {"bos": 11, "eos": 11}}


@cache
def table(name: str) -> dict[str, Any]:
    """One of the TOML files beside this module."""
    return tomllib.loads(files(__package__).joinpath(f"{name}.toml").read_text(encoding="utf-8"))


class Vocabulary:
    """`ids` maps each token to its id, and `roles` maps names such as "bos" to ids. `stops` end a generated text.

    A file without a tokenizer has no tokens, but it can still give roles to the rows of its embedding.
    """

    def __init__(self, file: GgufFile) -> None:
        self.metadata = Metadata(file)
        self.kind = self.metadata.value(Keys.Tokenizer.MODEL, "")
        listed = self.metadata.items(Keys.Tokenizer.LIST, str)
        self.tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(listed)]
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        self.size = len(self.tokens) or (file["token_embd.weight"].shape[0] if "token_embd.weight" in file else 0)
        self.types = self.for_each_token(Keys.Tokenizer.TOKEN_TYPE, int, TokenType.NORMAL)
        self.roles = {role: index for role, index in _DEFAULT_IDS.get(self.kind, {}).items() if index < self.size}
        self.stops: set[int] = set()
        special = table("special_tokens")
        for name, role in special["role"].items():
            self._find_role(name, role)
        self._find_stops(special)

    def for_each_token(self, key: str, kind: type[Any], default: Any) -> list[Any]:
        """A copy of a list in the metadata that has an item for each token."""
        values = self.metadata.items(key, kind) or [default] * len(self.tokens)
        if len(values) < len(self.tokens):
            raise self.metadata.refusal(key, f"it needs an item for each of the {len(self.tokens)} tokens")
        return values[: len(self.tokens)]

    def suppressed(self) -> list[int]:
        """The ids that the model must never write."""
        return [index for index in self.metadata.items("tokenizer.ggml.suppress_tokens", int) if 0 <= index < self.size]

    def _find_role(self, name: str, role: dict[str, Any]) -> None:
        for key in role["keys"]:
            if 0 <= (index := self.metadata.value(f"tokenizer.ggml.{key}_token_id", -1)) < self.size:
                self.roles[name] = index
        if name not in self.roles and (found := self._ids_of(role.get("texts", []))):
            self.roles[name], self.types[found[0]] = found[0], TokenType.CONTROL
        if name in self.roles and role.get("stops"):
            self.stops.add(self.roles[name])

    def _find_stops(self, special: dict[str, Any]) -> None:
        for index in self._ids_of(special["stops"]):
            self.stops.add(index)
            self.types[index] = TokenType.CONTROL
        for index in self._ids_of(special["shown"]):
            self.types[index] = TokenType.USER_DEFINED
        for exception in special["exception"]:
            if any(self.ids.keys() >= {exception["token"], *others} for others in exception["beside"]):
                self.stops.discard(index := self.ids[exception["token"]])
                self.types[index] = TokenType[exception["type"]]

    def _ids_of(self, texts: list[str]) -> list[int]:
        return [self.ids[text] for text in texts if text in self.ids]
