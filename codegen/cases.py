"""Test data for any format, derived from its spec. The same arguments give the same data."""

import math

import numpy as np

from qgen.codegen.codec.rows import join, pack_nearest
from qgen.codegen.codec.values import WIDE_FLOATS
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.fields import Field, every_value, split_joined, total_bits
from qgen.codegen.language.spec import Spec

_SCALE_EXPONENT = -7  # float fields are drawn with sizes from 2^-7 to 2^-5, like the scales of real models
_LARGEST_LEVEL = 2.0**60  # a product of larger ones might overflow


def ordinary_weights(spec: Spec, rows: int, columns: int, seed: int = 0) -> Array:
    """Packed rows with random codes, and scales of similar size and either sign."""
    return pack_nearest(spec, _tamed(spec, _ordinary_fields(spec, rows, columns, np.random.default_rng(seed))))


def every_entry(spec: Spec, *, is_tame: bool = False) -> Array:
    """Packed rows, one panel wide or a little more, with ordinary scales and every code of every variant.

    `is_tame` leaves out the float levels that are huge or not finite.
    """
    book, rng = spec.codebook, np.random.default_rng(1)
    columns = spec.block * math.ceil(256 / spec.block)
    variants, codes = len(book.levels), book.storable_codes
    # With this many rows, each variant is all but sure to be drawn often enough.
    needed = (1.5 if variants > 1 else 1) * variants * len(codes) * book.width / columns
    rows = max(33, math.ceil(needed), 16 * variants)
    raws = _ordinary_fields(spec, rows, columns, rng)
    shape = (rows, columns // book.width)
    drawn = np.broadcast_to(join(book.variant_fields, raws, shape[1]), shape).ravel()
    # Sort the places by their variant, at random within each, and deal out the codes in turn.
    order = np.lexsort((rng.random(drawn.size), drawn))
    chosen = np.empty(drawn.size, np.int64)
    chosen[order] = codes[np.arange(drawn.size) % len(codes)]
    raws |= split_joined(book.code_fields, chosen.reshape(shape))
    return pack_nearest(spec, _tamed(spec, raws) if is_tame else raws)


def any_bits(spec: Spec) -> Array:
    """Rows in which every stored bit is random: scales may be zero, subnormal, huge or not finite."""
    rng, columns = np.random.default_rng(2), ragged_columns(spec)
    raws = {
        name: rng.integers(field.choices, size=(67, field.values_in(columns))) for name, field in spec.fields.items()
    }
    for name, field in spec.fields.items():
        raws[name][0], raws[name][1] = 0, field.choices - 1  # a row of the lowest raw values, and one of the highest
    return pack_nearest(spec, raws)


def ragged_columns(spec: Spec, tiles: int = 2) -> int:
    """The columns of a row that is so many tiles and one block wide. A small block leaves a last tile partly empty."""
    return spec.block * (256 * tiles // spec.block + 1)


def gaussian_tokens(tokens: int, columns: int, seed: int = 3) -> Array:
    return np.random.default_rng(seed).standard_normal((tokens, columns), np.float32)


def expert_ids(tokens: int, top_k: int, experts: int) -> Array:
    """Random ids [tokens, top_k]. Each is drawn on its own, so a token may name an expert twice."""
    return np.random.default_rng(5).integers(experts, size=(tokens, top_k))


def exact_tokens(tokens: int, columns: int) -> Array:
    """Tokens of large whole numbers, which rounding to int8 leaves as they are, so that one wrong level stands out."""
    rng = np.random.default_rng(4)
    values = rng.integers(64, 128, (tokens, columns))
    values[:, ::16] = 127  # every group's largest value, so that its int8 scale is exactly 1
    return np.asarray(values * rng.choice([-1, 1], values.shape), np.float32)


def sparse_tokens(columns: int) -> Array:
    """32 tokens that together meet every weight. Each has a 1 or a -1 in every 32nd column, and is otherwise zero."""
    signs = np.random.default_rng(6).choice([-1, 1], columns)
    return np.asarray((np.arange(columns) % 32 == np.arange(32)[:, None]) * signs, np.float32)


def _tamed(spec: Spec, raws: dict[str, Array]) -> dict[str, Array]:
    """The raw values, with another code for each whose float levels are huge or not finite."""
    if not (book := spec.codebook).is_float:
        return raws
    is_tame = np.asarray((np.abs(book.levels, dtype=np.float32) < _LARGEST_LEVEL).all(axis=2))
    if is_tame.all():
        return raws
    length = raws[book.code_fields[0].name].shape[1]
    variants, codes = (join(fields, raws, length) for fields in (book.variant_fields, book.code_fields))
    return raws | split_joined(
        book.code_fields, np.where(is_tame[variants, codes], codes, is_tame.argmax(axis=1)[variants])
    )


def _ordinary_fields(spec: Spec, rows: int, columns: int, rng: np.random.Generator) -> dict[str, Array]:
    choices = _ordinary_exponents(spec)
    return {
        name: _draw(field, choices.get(name), (rows, field.values_in(columns)), rng)
        for name, field in spec.fields.items()
    }


def _draw(field: Field, choices: Array | None, shape: tuple[int, int], rng: np.random.Generator) -> Array:
    """Random raw values of a field. Floats get ordinary sizes, and an integer is one of `choices`, if there are any."""
    if field.type in WIDE_FLOATS:
        values: Array = np.exp2(_SCALE_EXPONENT + 2 * rng.random(shape)) * rng.choice([-1, 1], shape)
        return values.astype(WIDE_FLOATS[field.type]).view(f"<u{field.bits // 8}")
    if field.is_float:
        sizes = field.value(np.arange(field.choices))
        choices = np.flatnonzero((sizes >= 0.25) & (sizes <= 1))
    return rng.integers(field.choices, size=shape) if choices is None else rng.choice(choices, shape)


def _ordinary_exponents(spec: Spec) -> dict[str, Array]:
    """For each field under a `pow2`, the raw values that keep it near the size of an ordinary float."""
    choices = {}
    for node in (*spec.scale.walk(), *(spec.offset.walk() if spec.offset else ())):
        if node.op == "pow2" and (fields := spec.fields_of(node)):
            distance = np.abs(spec.evaluate(node.args[0], every_value(fields)) - _SCALE_EXPONENT)
            near = np.arange(1 << total_bits(fields))[distance <= distance.min() + 1]
            for field, raws in zip(fields, split_joined(fields, near).values(), strict=True):
                choices[field.name] = np.unique(np.minimum(raws if len(fields) == 1 else raws[:1], field.choices - 1))
    return choices
