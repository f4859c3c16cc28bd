"""Packed rows to fields and weights, and fields back to packed rows."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from qgen.codegen.codec.modules import module_of
from qgen.codegen.codec.records import gather, scatter
from qgen.codegen.codec.rotation import rotated
from qgen.codegen.errors import Error
from qgen.codegen.language.codebook import Codebook
from qgen.codegen.language.expressions import Array, Expr
from qgen.codegen.language.fields import Field, total_bits
from qgen.codegen.language.spec import Signs, Spec

_CHUNK_WEIGHTS, _GPU_CHUNK_WEIGHTS = 1 << 18, 1 << 26


def columns_of(spec: Spec, packed: Array) -> int:
    """The columns of a packed tensor. Refuses an array that cannot be one."""
    if not isinstance(packed, np.ndarray) or packed.dtype != np.uint8 or packed.ndim == 0:
        found = f"{packed.dtype} {list(packed.shape)}" if isinstance(packed, np.ndarray) else type(packed).__name__
        raise Error(f"packed weights are a NumPy uint8 array [..., rows, row_bytes], not {found}")
    return spec.columns(packed.shape[-1])


def unpack(spec: Spec, packed: Array) -> dict[str, Array]:
    columns = columns_of(spec, packed)
    raws = _unpack_rows(spec, packed.reshape(-1, packed.shape[-1]), columns)
    return {name: raw.reshape(*packed.shape[:-1], raw.shape[1]) for name, raw in raws.items()}


def _unpack_rows(spec: Spec, rows: Array, columns: int) -> dict[str, Array]:
    raws = gather(spec.storage, rows[:, spec.header.size :].reshape(-1, spec.storage.size))
    if spec.header.size:
        raws |= gather(spec.header, rows[:, : spec.header.size])
    return {name: raws[name].reshape(len(rows), field.values_in(columns)) for name, field in spec.fields.items()}


def pack(spec: Spec, raws: Mapping[str, Array]) -> Array:
    _check_raws(spec, raws)
    packed = pack_nearest(spec, raws)
    if spec.storage.gray_words:
        for name, stored in unpack(spec, packed).items():
            if not np.array_equal(stored, raws[name]):
                raise Error(f"{spec.name} cannot store these values of {name}: a Gray-coded word has even parity")
    return packed


def pack_nearest(spec: Spec, raws: Mapping[str, Array]) -> Array:
    """Packs as `pack` does, but checks nothing. A Gray-coded word of odd parity gets its lowest bit flipped."""
    leading, columns = _shape(spec, raws)
    rows, blocks = math.prod(leading), columns // spec.block
    by_block = {name: raws[name].reshape(rows * blocks, len(at)) for name, at in spec.storage.positions.items()}
    body = scatter(spec.storage, by_block, rows * blocks).reshape(rows, blocks * spec.storage.size)
    if spec.header.size:
        header = scatter(spec.header, {name: raws[name].reshape(rows, 1) for name in spec.header.positions}, rows)
        body = np.concatenate([header, body], axis=1)
    return body.reshape(*leading, spec.row_bytes(columns))


def dequantize(spec: Spec, packed: Array) -> Array:
    columns = columns_of(spec, packed)
    weights = decode_rows(spec, packed.reshape(-1, packed.shape[-1]))
    if spec.rotation > 1:
        for chunk in np.array_split(weights, weights.size // _CHUNK_WEIGHTS + 1):
            chunk[...] = rotated(chunk, spec.rotation)
    return weights.reshape(*packed.shape[:-1], columns)


def decode_rows(spec: Spec, rows: Array) -> Array:
    """The weights of packed [rows, row_bytes] as they are stored, so with any rotation, on NumPy or CuPy."""
    xp, columns = module_of(rows), spec.columns(rows.shape[1])
    weights: Array = xp.empty((len(rows), columns), np.float32)
    step = max(1, (_CHUNK_WEIGHTS if xp is np else _GPU_CHUNK_WEIGHTS) // columns)
    for start in range(0, len(rows), step):
        raws, out = _unpack_rows(spec, rows[start : start + step], columns), weights[start : start + step]
        out[...] = levels(spec, raws, columns)
        with np.errstate(all="ignore"):  # a stored scale may be huge or not finite
            for operation, expr in ((xp.multiply, spec.scale), (xp.add, spec.offset)):
                if expr:  # adding an absent offset would lose -0
                    numbers = _shared_values(spec, expr, raws)
                    groups = out.reshape(len(out), numbers.shape[-1], -1)
                    operation(groups, numbers[..., None], out=groups)
    return weights


def join(fields: Sequence[Field], raws: Mapping[str, Array], length: int) -> Array:
    """The fields' raw bits side by side, the first lowest, with `length` values a row."""
    dtype = np.min_scalar_type((1 << total_bits(fields)) - 1)
    joined, low = np.zeros((), dtype), 0
    for field in fields:
        raw = raws[field.name].astype(dtype, copy=False)
        joined = joined | _spread(raw * (1 << low), length) if low else _spread(raw, length)
        low += field.bits
    return joined


@np.errstate(invalid="ignore")
def levels(spec: Spec, raws: Mapping[str, Array], columns: int) -> Array:
    """Each weight's level with its sign applied, as int8 or float32 [rows, columns]."""
    book = spec.codebook
    entries = join(book.code_fields + book.variant_fields, raws, columns // book.width)
    xp = module_of(entries)
    if book.is_float or book.width > 1 or entries.dtype != np.uint8 or xp is not np:
        values: Array = xp.asarray(book.levels).reshape(-1, book.width).take(entries, axis=0)
    elif (shift := _shift_of_levels(book)) is not None:
        values = entries.view(np.int8) + shift if shift else entries.view(np.int8)
    else:  # several times as fast as `take`
        values = np.frombuffer(entries.tobytes().translate(book.levels.tobytes().ljust(256)), np.int8)
    values = values.reshape(-1, columns)
    return values * _signs(spec.signs, raws) if spec.signs else values


@lru_cache(maxsize=128)
def _shift_of_levels(book: Codebook) -> np.int8 | None:
    """What each level is greater by than the raw bits that choose it, if that is the same for all."""
    shifts = np.unique(book.levels.ravel() - np.arange(book.levels.size).astype(np.int8))
    return shifts[0] if len(shifts) == 1 else None


def _signs(signs: Signs, raws: Mapping[str, Array]) -> Array:
    """1 or -1 for each weight, as int8."""
    raw = raws[signs.field.name]
    if signs.parity:
        raw = raw | (np.bitwise_count(raw) & 1).astype(raw.dtype) << signs.field.bits
    if (count := signs.field.bits + signs.parity) > 1:
        bits = np.unpackbits(raw.view(np.uint8), bitorder="little").reshape(-1, 8 * raw.itemsize)
        raw = bits[:, :count].reshape(len(raw), -1)
    return 1 - 2 * raw.view(np.int8)


def _shared_values(spec: Spec, expr: Expr, raws: Mapping[str, Array]) -> Array:
    """The expression's value, once for each run of weights that shares it."""
    names = expr.names()
    groups = math.lcm(*[raws[name].shape[-1] for name in names])
    values = {name: _spread(spec.fields[name].value(raws[name]), groups) for name in names}
    numbers = spec.evaluate(expr, values, module_of(next(iter(raws.values())))).astype(np.float32, copy=False)
    return numbers if numbers.ndim else numbers[None]


def _spread(values: Array, length: int) -> Array:
    return values if values.shape[-1] == length else values.repeat(length // values.shape[-1], axis=-1)


def _shape(spec: Spec, raws: Mapping[str, Array]) -> tuple[tuple[int, ...], int]:
    codes = raws[spec.codebook.code_fields[0].name]
    return codes.shape[:-1], codes.shape[-1] * spec.codebook.width


def check_names(spec: Spec, fields: Mapping[str, object]) -> None:
    """Refuses anything but a mapping with each of the spec's fields."""
    if not isinstance(fields, Mapping):
        raise Error(f"give a dict with an array for each of {', '.join(spec.fields)}, not {type(fields).__name__}")
    if set(fields) != set(spec.fields):
        given = ", ".join(map(str, fields)) or "none"
        raise Error(f"{spec.name} has the fields {', '.join(spec.fields)}, not {given}")


def _check_raws(spec: Spec, raws: Mapping[str, Array]) -> None:
    check_names(spec, raws)
    for name, raw in raws.items():
        if not isinstance(raw, np.ndarray) or raw.dtype.kind not in "iu" or raw.ndim == 0:
            raise Error(f"field {name} must be an integer array of raw bits; `pack_values` takes its numbers")
        if raw.size and not 0 <= raw.min() <= raw.max() < spec.fields[name].choices:
            raise Error(f"raw values of {name} run from 0 to {spec.fields[name].choices - 1}")
    leading, columns = _shape(spec, raws)
    spec.row_bytes(columns)
    for name, field in spec.fields.items():
        if raws[name].shape != (wanted := (*leading, field.values_in(columns))):
            raise Error(f"for {columns} columns, field {name} has the shape {wanted}, not {raws[name].shape}")
