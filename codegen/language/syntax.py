"""Text to statements, through the Lark grammar. Nothing here knows what a statement means."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from typing import Any

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from qgen.codegen.language import limits
from qgen.codegen.language.expressions import FUNCTIONS, SYMBOLS, Expr, Mistake, Position
from qgen.codegen.language.fields import FLOAT_BITS

FORMS = {
    "format": "`format NAME`",
    "id": "`id N`",
    "block": "`block N`",
    "table": '`table NAME = [A, B, ...]`, `table NAME = "FILE"` or `table NAME[n < N, j < W] = EXPR`',
    "field": "`field NAME TYPE`, `field NAME TYPE per N` or `field NAME TYPE per row`",
    "scale": "`scale EXPR`",
    "offset": "`offset EXPR`",
    "level": "`level EXPR`",
    "signs": "`signs bits FIELD` or `signs parity FIELD`",
    "rotate": "`rotate hadamard N`",
    "layout": "`layout N bytes`",
}
_TERMINALS = {
    "_NL": "the end of the line",
    "NAME": "a name",
    "INT": "a whole number",
    "NUMBER": "a number",
    "STRING": "a file name in double quotes",
    "TYPE": f"a type (u1 to u16, i2 to i16, {', '.join(FLOAT_BITS)} or trit)",
    "ROTATE": "`rotate hadamard`",
    "UNIT": "`bit`, `trit`, `gray`",
    "SCHEME": "`bits` or `parity`",
    "$END": "the end of the file",
}


@dataclass(frozen=True)
class Statement:
    """A rule of the grammar and its children: tokens, expressions, nested statements, or None where absent."""

    kind: str
    parts: tuple[Any, ...]

    @property
    def at(self) -> Position:
        return position(next(part for part in self.parts if part is not None))


def position(part: Token | Expr | Statement) -> Position:
    return Position(part.line or 1, part.column or 1) if isinstance(part, Token) else part.at


def parse(text: str) -> list[Statement]:
    try:
        tree = _parser().parse(text + "\n")
    except UnexpectedToken as error:
        found = _TERMINALS[error.token.type] if error.token.type in ("_NL", "$END") else f"`{error.token}`"
        raise _unexpected(text, position(error.token), found, error.accepts or error.expected) from None
    except UnexpectedCharacters as error:
        raise _unexpected(text, Position(error.line, error.column), repr(error.char), error.allowed) from None
    return [_convert(child, 0) for child in tree.children]


@cache
def _parser() -> Lark:
    return Lark((files(__package__) / "quant.lark").read_text("utf-8"), parser="lalr")


def _unexpected(text: str, at: Position, found: str, terminals: set[str]) -> Mistake:
    """The grammar takes a line that starts with an unknown word for a field's place, which it seldom is."""
    line = [*text.split("\n"), ""][at.line - 1].partition("#")[0]
    first = re.match(r"\s*([A-Za-z_]\w*)", line)
    word = first[1] if first and not re.search(r"\bat\b", line) else ""
    if word == "rotate":
        size = re.search(r"\b[0-9]{1,10}\b", line)
        return Mistake(at, f"found {found}; a rotation is written `rotate hadamard {size[0] if size else 'N'}`")
    if first and word and word not in FORMS and first.end() < at.column and "[" not in line:
        meant = closest(word, FORMS)
        hint = f"did you mean {FORMS[meant]}?" if meant else f"there are {', '.join(FORMS)}, and `FIELD at BYTE`"
        cause = f"unknown statement {word:.{limits.NAME_CHARACTERS}}; {hint}"
        return Mistake(Position(at.line, first.start(1) + 1), cause)
    wanted = sorted(_TERMINALS.get(name) or f"`{_parser().get_terminal(name).pattern.value}`" for name in terminals)
    form = f"; write {FORMS[word]}" if word in FORMS else ""
    return Mistake(at, f"found {found}, expected {' or '.join(wanted)}{form}")


def closest(word: str, known: Iterable[str]) -> str | None:
    """The known word that this one may be a misspelling of."""
    by_letters = {name.lower(): name for name in known}
    return next(
        (by_letters[name] for name in get_close_matches(word[: limits.NAME_CHARACTERS].lower(), by_letters)), None
    )


def _convert(node: Any, depth: int) -> Any:
    if not isinstance(node, Tree):
        if node is not None and node.type == "NAME" and len(node) > limits.NAME_CHARACTERS:
            raise Mistake(position(node), f"a name has at most {limits.NAME_CHARACTERS} characters; shorten it")
        return node
    if depth > limits.DEPTH:
        token = next(child for tree in node.iter_subtrees() for child in tree.children if isinstance(child, Token))
        cause = f"the expression is more than {limits.DEPTH} operations deep"
        raise Mistake(position(token), f"{cause}; group a long sum in brackets, or move a part into a table")
    kind, parts = str(node.data).rstrip("_"), tuple(_convert(child, depth + 1) for child in node.children)
    match kind:
        case "number":
            return Expr(kind, number=_number(parts[0]), at=position(parts[0]))
        case "name" | "lookup":
            return Expr(kind, parts[1:], str(parts[0]), at=position(parts[0]))
        case "call":
            if parts[0] not in FUNCTIONS:
                raise Mistake(position(parts[0]), f"unknown function {parts[0]}; there are {', '.join(FUNCTIONS)}")
            return Expr(str(parts[0]), parts[1:], at=position(parts[0]))
        case _ if kind in SYMBOLS or kind == "neg":
            return Expr(kind, parts, at=parts[0].at)
    return Statement(kind, parts)


def _number(token: Token) -> int | float:
    is_hex = token.startswith("0x")
    if is_hex or token.isdigit():
        if len(token) <= 20 and (whole := int(token, 16 if is_hex else 10)) < 1 << 63:
            return whole
        raise Mistake(
            position(token), "the number does not fit in 63 bits; write a float, or build it with `<<` and `|`"
        )
    if float(token) > 3.4e38:
        raise Mistake(position(token), "the number does not fit in a float32; the largest is 3.4e38")
    return float(token)
