"""Text to statements, through the Lark grammar. Nothing here knows what a statement means."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from qgen.codegen.language import limits
from qgen.codegen.language.expressions import FUNCTIONS, SYMBOLS, Expr, Mistake, Position
from qgen.codegen.language.fields import FLOAT_BITS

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
        raise Mistake(position(error.token), _unexpected(found, error.accepts or error.expected)) from None
    except UnexpectedCharacters as error:
        raise Mistake(Position(error.line, error.column), _unexpected(repr(error.char), error.allowed)) from None
    return [_convert(child, 0) for child in tree.children]


@cache
def _parser() -> Lark:
    return Lark((files(__package__) / "quant.lark").read_text("utf-8"), parser="lalr")


def _unexpected(found: str, terminals: set[str]) -> str:
    wanted = sorted(_TERMINALS.get(name) or f"`{_parser().get_terminal(name).pattern.value}`" for name in terminals)
    return f"found {found}, expected {' or '.join(wanted)}"


def _convert(node: Any, depth: int) -> Any:
    if not isinstance(node, Tree):
        if node is not None and node.type == "NAME" and len(node) > limits.NAME_CHARACTERS:
            raise Mistake(position(node), f"a name has at most {limits.NAME_CHARACTERS} characters")
        return node
    if depth > limits.DEPTH:
        token = next(child for tree in node.iter_subtrees() for child in tree.children if isinstance(child, Token))
        raise Mistake(position(token), f"the expression is more than {limits.DEPTH} operations deep")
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
        raise Mistake(position(token), "the number does not fit in 63 bits")
    if float(token) > 3.4e38:
        raise Mistake(position(token), "the number does not fit in a float32")
    return float(token)
