"""Checks a spec's statements against each other and builds the `Spec`."""

import math
from collections.abc import Callable, Sized
from functools import cache
from itertools import takewhile

from qgen.codegen.errors import Error
from qgen.codegen.language import limits
from qgen.codegen.language.codebook import enumerate_levels
from qgen.codegen.language.expressions import Array, Expr, Mistake, Position, evaluate, is_float
from qgen.codegen.language.fields import NAMED_TYPE_BITS, Field, every_value, total_bits
from qgen.codegen.language.spec import Signs, Source, Spec, float_names
from qgen.codegen.language.storage import Storage, store_as_placed, store_in_order
from qgen.codegen.language.syntax import FORMS, Statement, parse, position
from qgen.codegen.language.tables import EntriesReader, Table, arrays, check_names, parse_entries, read_table, unknown

SMALLEST_GROUP = 16
ROTATIONS = (32, 64, 128, 256)
_KEYWORDS = FORMS.keys() - {"rotate"}
_REQUIRED = {"format": "format MINE", "block": "block 32", "scale": "scale 1", "level": "level code - 8"}


def read_spec(text: str, origin: str, read_file: Callable[[str], str]) -> Spec:
    """`origin` names the text in errors. `read_file` gives the text of a table's file."""
    files: dict[str, str] = {}

    @cache
    def read_once(name: str) -> Array:
        files[name] = read_file(name)
        if sum(map(len, files.values())) > limits.TABLE_CHARACTERS:
            hint = "write fewer digits, or compute a table by a formula"
            raise ValueError(f"a spec's table files hold at most {limits.TABLE_CHARACTERS} characters; {hint}")
        return parse_entries(files[name])

    if len(text) > limits.SPEC_CHARACTERS:
        raise Error(f"{origin}:1:1: a spec has at most {limits.SPEC_CHARACTERS} characters; put its tables in files")
    try:
        return _Reader(parse(text), read_once).spec(_opening_comment(text), Source(text, tuple(files.items())))
    except Mistake as mistake:
        line, column = mistake.at
        shown = [*text.split("\n"), ""][line - 1].replace("\t", " ")
        pointer = f"\n    {shown}\n    {'^':>{column}}" if shown.strip() and len(shown) <= 200 else ""
        raise Error(f"{origin}:{line}:{column}: {mistake}{pointer}") from None


def _opening_comment(text: str) -> str:
    lines = takewhile(lambda line: line.startswith("#"), map(str.strip, text.strip().splitlines()))
    return " ".join(" ".join(line.lstrip("#") for line in lines).split())


class _Reader:
    def __init__(self, statements: list[Statement], read_file: EntriesReader) -> None:
        self.single: dict[str, Statement] = {}
        self.places: list[Statement] = []
        self.tables: dict[str, Table] = {}
        self.fields: dict[str, Field] = {}
        for statement in statements:
            if statement.kind in ("field", "place") or statement.kind.endswith("_table"):
                continue
            if first := self.single.get(statement.kind):
                cause = f"a second `{statement.kind}`; the first is on line {first.at.line}"
                raise Mistake(statement.at, f"{cause}, so remove one of them")
            self.single[statement.kind] = statement
        for kind, example in _REQUIRED.items():
            if kind not in self.single:
                raise Mistake(Position(1, 1), f"the spec has no `{kind}` line; add one, such as `{example}`")
        self.block = self._block()
        for statement in statements:
            if statement.kind == "place":
                self.places.append(statement)
            elif statement.kind == "field":
                self.fields[self._new_name(statement)] = self._field(statement)
            elif statement.kind.endswith("_table"):
                self.tables[self._new_name(statement)] = read_table(statement, self.tables, read_file)
        self.floats = float_names(self.fields, self.tables)

    def spec(self, description: str, source: Source) -> Spec:
        name = self.single["format"].parts[1]
        scale, level, signs = self._group_value("scale"), self._level(), self._signs()
        offset = self._group_value("offset") if "offset" in self.single else None
        used = scale.names() | level.names() | (offset.names() if offset else set())
        for field in self.fields.values():
            if field.name not in used and not (signs and signs.field == field):
                hint = "remove it, or use it in `scale`, `offset`, `level` or `signs`"
                raise Mistake(field.at, f"field {field.name} is never used; {hint}")
        if signs and signs.field.name in used:
            cause = f"{signs.field.name} holds signs, so no expression can use it"
            raise Mistake(self.single["signs"].at, f"{cause}; remove it from them, since `signs` applies it")
        spec = Spec(
            name=str(name),
            description=description,
            id=int(self.single["id"].parts[1]) if "id" in self.single else None,
            block=self.block,
            fields=self.fields,
            tables=self.tables,
            scale=scale,
            offset=offset,
            level=level,
            signs=signs,
            rotation=self._rotation(),
            codebook=enumerate_levels(level, self.fields, self.tables, signed=signs is not None),
            header=store_in_order([field for field in self.fields.values() if not field.per], self.block),
            storage=self._storage(),
            source=source,
        )
        if spec.gpu_bits > limits.GPU_BITS:
            cause = f"a weight would take {spec.gpu_bits:.3g} bits on the GPU; the limit is {limits.GPU_BITS}"
            hint = "give fields fewer bits, or a larger `per` that is a power of two"
            raise Mistake(self.single["format"].at, f"{cause}, so {hint}")
        return spec

    def _block(self) -> int:
        token = self.single["block"].parts[1]
        if int(token) % SMALLEST_GROUP or not 0 < int(token) <= limits.BLOCK_WEIGHTS:
            cause = f"a block is a multiple of {SMALLEST_GROUP} weights, up to {limits.BLOCK_WEIGHTS}, not {token}"
            near = min(max(math.lcm(int(token), SMALLEST_GROUP), SMALLEST_GROUP), limits.BLOCK_WEIGHTS)
            raise Mistake(position(token), f"{cause}; write `block {near}`, or `per row` after what a row shares")
        return int(token)

    def _new_name(self, statement: Statement) -> str:
        name = str(statement.parts[0])
        if name in self.fields or name in self.tables:
            raise Mistake(statement.at, f"{name} is declared twice; give one of them another name")
        known: Sized
        kind, known, most = "fields", self.fields, limits.FIELDS
        if statement.kind != "field":
            kind, known, most = "tables", self.tables, limits.TABLES
        if len(known) == most:
            raise Mistake(statement.at, f"a spec has at most {most} {kind}; join some of them into one")
        if name in _KEYWORDS:
            raise Mistake(statement.at, f"`{name}` is a keyword; choose another name")
        return name

    def _field(self, statement: Statement) -> Field:
        name, kind, per = statement.parts
        field = Field(str(name), str(kind), None if per == "row" else int(per or self.block), statement.at)
        if kind not in NAMED_TYPE_BITS and not 1 + field.is_signed <= field.bits <= 16:
            hint = "write u1" if field.bits < 2 else "split it into several fields"
            raise Mistake(position(kind), f"integer types are u1 to u16 and i2 to i16, not {kind}; {hint}")
        if field.per is not None and (field.per == 0 or self.block % field.per):
            divisors = ", ".join(str(n) for n in range(1, self.block + 1) if self.block % n == 0)
            raise Mistake(position(per), f"per {per} does not divide the block of {self.block}; use {divisors} or row")
        return field

    def _group_value(self, kind: str) -> Expr:
        """The checked expression of `scale` or `offset`, whose value a group of weights shares."""
        expr: Expr = self.single[kind].parts[1]
        check_names(expr, self.fields, self.tables)
        for node in expr.walk():
            if node.op == "name" and (per := self.fields[node.name].per) and per % SMALLEST_GROUP:
                cause = f"`{kind}` is shared by a multiple of {SMALLEST_GROUP} weights, but {node.name} is per {per}"
                hint = f"write `per {math.lcm(per, SMALLEST_GROUP)}` for it, or move it to `level`"
                raise Mistake(node.at, f"{cause}; {hint}")
        self._try_every_value(expr)
        return expr

    def _try_every_value(self, expr: Expr) -> None:
        """Runs each integer part over all values of its fields, so that no stored bytes can make it fail later."""
        if is_float(expr, self.floats) and expr.op != "lookup":
            for arg in expr.args:
                self._try_every_value(arg)
            return
        fields = [self.fields[name] for name in sorted(expr.names())]
        if total_bits(fields) > limits.ENUMERATED_BITS:
            cause = f"the fields of `{expr}` have {total_bits(fields)} bits; the limit is {limits.ENUMERATED_BITS}"
            raise Mistake(expr.at, f"{cause}, so give them fewer, or combine them as floats, as in `1.0 * a * b`")
        evaluate(expr, every_value(fields), arrays(self.tables))

    def _level(self) -> Expr:
        expr: Expr = self.single["level"].parts[1]
        check_names(expr, self.fields, self.tables, grids=True)
        is_float(expr, self.floats)  # refuses a float among the operands of `&` and the like
        return expr

    def _rotation(self) -> int:
        if "rotate" not in self.single:
            return 1
        _, kind, size = self.single["rotate"].parts
        if kind != "hadamard":
            raise Mistake(position(kind), f"unknown rotation {kind}; write `rotate hadamard {size}`")
        if int(size) not in ROTATIONS:
            raise Mistake(
                position(size), f"a rotation takes 32, 64, 128 or 256 weights, not {size}; write one of those"
            )
        if self.block % int(size):
            cause = f"a rotation of {size} does not divide the block of {self.block}"
            block, smaller = math.lcm(self.block, int(size)), math.gcd(self.block, int(size))
            hint = f"write `block {block}`, and `per {self.block}` after fields that had none"
            if block > limits.BLOCK_WEIGHTS:
                hint = f"write `rotate hadamard {smaller}`" if smaller in ROTATIONS else f"choose a multiple of {size}"
            raise Mistake(position(size), f"{cause}; {hint}")
        return int(size)

    def _signs(self) -> Signs | None:
        if "signs" not in self.single:
            return None
        _, scheme, name = self.single["signs"].parts
        if name not in self.fields:
            raise Mistake(position(name), unknown("name", name, self.fields))
        signs = Signs(self.fields[name], scheme == "parity")
        if signs.field.per not in (1, 2, 4, 8, 16) or signs.field.type != f"u{signs.field.per - signs.parity}":
            example = "u7 per 8" if signs.parity else "u1 per 1"
            need = "one bit fewer than its weights" if signs.parity else "one bit a weight"
            raise Mistake(position(name), f"`signs {scheme}` needs a field with {need}; declare it as in `{example}`")
        return signs

    def _storage(self) -> Storage:
        fields = [field for field in self.fields.values() if field.per]
        if "layout" in self.single:
            return store_as_placed(fields, self.block, self.single["layout"], self.places, self.tables)
        if self.places:
            raise Mistake(self.places[0].at, "a field is placed, but the spec has no `layout N bytes` line; add one")
        return store_in_order(fields, self.block)
