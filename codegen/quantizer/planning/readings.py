"""Readings of a spec: other specs, easier to search, whose every choice of fields means the same in the original.

A reading holds some fields at fixed values, or moves a zero point out of `level` into the offset. The quantizer
searches each reading and keeps the best, so a spec does at least as well as the same spec without a field.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from qgen.codegen.language.codebook import enumerate_levels
from qgen.codegen.language.expressions import Expr, Mistake, is_float
from qgen.codegen.language.fields import split_joined
from qgen.codegen.language.spec import Spec
from qgen.codegen.quantizer.levels import MOST_VARIANTS, ends_of, tried_variants, usable_codes
from qgen.codegen.quantizer.planning.algebra import ZERO, number, product, split_level, substituted, total

_MOST_REDUCTIONS = 16  # of one spec
_FEW_VARIANTS = 4  # are each worth a search of their own
_ALIKE = 0.8  # the share of the whole codebook's range that each variant must cover


class Reading(NamedTuple):
    """`held` has the raw bits of fields that `spec` no longer reads. Any other such field is stored as 0."""

    spec: Spec
    held: Mapping[str, int]


def span_size(spec: Spec, columns: int) -> int:
    """The fewest neighbouring weights that share no field with other weights, and so can be quantized alone."""
    words = spec.block if spec.storage.gray_words else 1
    return math.lcm(16, words, *(field.per or columns for field in spec.fields_of(spec.scale, spec.offset, spec.level)))


@lru_cache(maxsize=64)
def readings(spec: Spec, span: int) -> list[Reading]:
    """The readings that together cover a spec with all its fields."""
    if _variants_follow_groups(spec, span):
        return [Reading(spec, {})]
    moved = lifted(spec)
    found = [] if moved is None else _with_each_variant(moved, span)
    if moved is None or len(spec.codebook.levels) <= _FEW_VARIANTS:
        found += _with_each_variant(spec, span)
    return found


@lru_cache(maxsize=64)
def reductions(spec: Spec) -> dict[Spec, list[Spec]]:
    """For the spec, and for each spec that lacks some of its fields: the specs that lack one more."""
    known, queue = {_meaning(spec): spec}, [spec]
    found: dict[Spec, list[Spec]] = {}
    for larger in queue:
        found[larger] = []
        for smaller in _without_one_field(larger):
            meaning = _meaning(smaller)
            if meaning not in known and len(queue) <= _MOST_REDUCTIONS:
                known[meaning] = smaller
                queue.append(smaller)
            if meaning in known and known[meaning] not in (larger, *found[larger]):
                found[larger].append(known[meaning])
    return found


def _meaning(spec: Spec) -> tuple[object, ...]:
    return spec.scale, spec.offset, spec.level, spec.signs


def _without_one_field(spec: Spec) -> Iterator[Spec]:
    for field in spec.fields_of(spec.scale, spec.offset, spec.level):
        smaller = None if field in spec.codebook.code_fields else _holding(spec, {field.name: 0})
        if smaller and smaller.scale.names():
            yield smaller
    if spec.signs and spec.offset:
        yield replace(spec, signs=None)


def _holding(spec: Spec, raws: Mapping[str, int]) -> Spec | None:
    """The spec with some fields replaced by numbers, unless the codes would have no effect, or a divisor could be 0."""
    values = {name: spec.fields[name].value(np.array([raw])).item() for name, raw in raws.items()}
    scale, level = substituted(spec, spec.scale, values), substituted(spec, spec.level, values)
    offset = substituted(spec, spec.offset or ZERO, values)
    if scale == ZERO or not level.names() & _code_names(spec):
        return None
    stored = dict.fromkeys(spec.fields.keys() - scale.names() - offset.names() - level.names(), 0) | values
    searched = _divisors(scale, offset, level)  # the search keeps these from 0; it does not see the others
    for divisor in (substituted(spec, own, stored) for own in _divisors(spec.scale, spec.offset or ZERO, spec.level)):
        if divisor == ZERO or (divisor.names() and divisor not in searched):
            return None
    return _rewritten(spec, scale, level, offset)


def _divisors(*exprs: Expr) -> list[Expr]:
    return [node.args[1] for expr in exprs for node in expr.walk() if node.op == "div"]


def _rewritten(spec: Spec, scale: Expr, level: Expr, offset: Expr) -> Spec | None:
    """None if the new levels do not fit an int8, or if no code has finite ones."""
    book = spec.codebook
    if book.is_float and not is_float(level, spec.float_names):
        level = Expr("mul", (number(1.0), level))
    if level != spec.level:
        try:
            book = enumerate_levels(level, spec.fields, spec.tables, signed=spec.signs is not None)
        except Mistake:
            return None
    if not usable_codes(book).any():
        return None
    return replace(spec, scale=scale, level=level, offset=None if offset == ZERO else offset, codebook=book)


def _code_names(spec: Spec) -> set[str]:
    return {field.name for field in spec.codebook.code_fields}


def shares_a_variant_field(spec: Spec) -> bool:
    return any(field in spec.codebook.variant_fields for field in spec.fields_of(spec.scale, spec.offset))


def _variants_follow_groups(spec: Spec, span: int) -> bool:
    """Whether rounding can choose the variants by itself: they are few and alike, and each group has its own."""
    book, group = spec.codebook, spec.group_size(span)
    lowest, highest = ends_of(book)
    are_alike = (highest - lowest).min() >= _ALIKE * (highest.max() - lowest.min())
    are_fine = all(group % (field.per or span) == 0 for field in book.variant_fields)
    return bool(are_alike and are_fine and len(book.levels) <= MOST_VARIANTS and not shares_a_variant_field(spec))


@lru_cache(maxsize=64)
def lifted(spec: Spec) -> Spec | None:
    """The spec with what multiplies or shifts all levels moved to the scale and offset, as the `z` of `code - z`."""
    gain, core, shift = split_level(spec.level, _code_names(spec))
    moved = spec.fields_of(gain, shift)
    if not moved or (spec.signs and (shift != ZERO or any((field.per or 0) % 16 for field in moved))):
        return None
    offset = total([spec.offset or ZERO, product([spec.scale, shift])])
    return _rewritten(spec, product([spec.scale, gain]), core, offset)


def _with_each_variant(spec: Spec, span: int) -> list[Reading]:
    """The spec with its variants left to rounding, where that is possible, and then with each variant held."""
    found = [] if shares_a_variant_field(spec) else [Reading(spec, {})]
    if not _variants_follow_groups(spec, span):
        for variant in tried_variants(spec.codebook):
            held = {name: int(raw) for name, raw in split_joined(spec.codebook.variant_fields, variant).items()}
            if smaller := _holding(spec, held):
                found.append(Reading(smaller, held))
    return found
