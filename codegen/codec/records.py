"""Moves raw field values in and out of stored records: blocks, or row headers."""

import math
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from qgen.codegen.codec.modules import module_of
from qgen.codegen.language.codings import TRITS_PER_BYTE, base3_byte, gray_coded, gray_decoded, trit_in
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.storage import Storage

_POWERS_OF_THREE = 3 ** np.arange(TRITS_PER_BYTE, dtype=np.uint16)[:, None]


class _Run(NamedTuple):
    """Bits of a field that lie side by side within one byte, in every one of its values."""

    low: int  # its lowest bit in a value
    mask: int
    bytes: Array  # for each value, its byte
    shifts: Array  # and its lowest bit there
    is_shifted: bool
    window: slice  # of the record, with all those bytes
    piece: int  # so many neighbouring values always come from neighbouring bytes, and are copied together
    pieces: Array  # the place of each in the window


class _Place(NamedTuple):
    """Where a field's bits lie in a record."""

    dtype: np.dtype[np.unsignedinteger]  # of its raw values
    runs: list[_Run]  # the lowest first
    whole_bytes: _Run | None  # if its values are stored just as `dtype` holds them, all their bytes in order


def gather(storage: Storage, records: Array) -> dict[str, Array]:
    """Reads each field's raw values, unsigned [records, values], from records that are uint8 [records, size]."""
    expanded, raws = _expand(storage, records), dict[str, Array]()
    for name, (dtype, runs, whole_bytes) in _places(storage).items():
        if whole_bytes:
            raws[name] = _read(whole_bytes, expanded).view(dtype)
            continue
        raws[name] = _read(runs[0], expanded).astype(dtype, copy=False)
        for run in runs[1:]:
            raws[name] |= _read(run, expanded).astype(dtype, copy=False) * (1 << run.low)
    return raws


def _read(run: _Run, expanded: Array) -> Array:
    """The run's bits in each value, as a new uint8 array [records, values]."""
    xp, bits = module_of(expanded), expanded[:, run.window]
    if run.piece == len(run.bytes):
        bits = bits.copy()
    else:
        pieces = bits.reshape(len(bits), bits.shape[1] // run.piece, run.piece)
        bits = pieces.take(xp.asarray(run.pieces), axis=1).reshape(len(bits), len(run.bytes))
    if run.is_shifted:
        bits >>= xp.asarray(run.shifts)
    if run.mask < 255:
        bits &= run.mask
    return bits


def scatter(storage: Storage, raws: Mapping[str, Array], count: int) -> Array:
    """The inverse of `gather`. Bits that no field claims are zero, and a Gray-coded word's parity is made even."""
    xp = module_of(next(iter(raws.values())))
    expanded = xp.zeros((storage.expanded_size, count), np.uint8)
    for name, (dtype, runs, _) in _places(storage).items():
        raw = raws[name].T.astype(dtype, order="C")
        for run in runs:
            bits = (raw >> run.low & run.mask).astype(np.uint8, copy=False)
            for shift in np.unique(run.shifts).tolist():  # no two values with one shift share a byte
                values = np.flatnonzero(run.shifts == shift)
                expanded[xp.asarray(run.bytes[values])] |= bits[xp.asarray(values)] * np.uint8(1 << shift)
    return _contract(storage, expanded.T)


@lru_cache(maxsize=128)
def _places(storage: Storage) -> dict[str, _Place]:
    found = {}
    for name, positions in storage.positions.items():
        breaks = ((np.diff(positions) != 1) | (positions[:, 1:] % 8 == 0)).any(axis=0)
        edges = [0, *(np.flatnonzero(breaks) + 1).tolist(), positions.shape[1]]
        byte, digit = np.divmod(positions // 8 - storage.digits_start, TRITS_PER_BYTE)
        regrouped = 8 * (storage.digits_start + digit * len(storage.trit_bytes) + byte) + positions % 8
        positions = np.where(byte < 0, positions, regrouped)  # as `_expand` has the digits
        runs = [_run(low, high, positions[:, low]) for low, high in pairwise(edges)]
        dtype = np.min_scalar_type((1 << positions.shape[1]) - 1)
        is_whole = [run.mask for run in runs] == [255] * dtype.itemsize
        found[name] = _Place(dtype, runs, _run(0, 8, positions[:, ::8].ravel()) if is_whole else None)
    return found


def _run(low: int, high: int, positions: Array) -> _Run:
    where, first = positions // 8, int(positions.min()) // 8
    places = where - first
    jumps = np.flatnonzero(np.diff(places, prepend=-2) != 1)
    piece = math.gcd(len(places), *jumps.tolist(), *places[jumps].tolist())
    window, shifts = slice(first, int(where.max()) + 1), (positions % 8).astype(np.uint8)
    return _Run(
        low, (1 << (high - low)) - 1, where, shifts, bool(shifts.any()), window, piece, places[::piece] // piece
    )


def _gray_bytes(storage: Storage) -> list[int]:
    return [word + byte for word in storage.gray_words for byte in (0, 1)]


def _expand(storage: Storage, records: Array) -> Array:
    """Appends the decoded Gray words and base-3 digits, as in language/storage.py, but with all first digits first."""
    if storage.expanded_size == storage.size:
        return records
    xp = module_of(records)
    words, trits = (records.take(xp.asarray(at, np.intp), axis=1) for at in (_gray_bytes(storage), storage.trit_bytes))
    words = gray_decoded(words.view("<u2"))
    digits = trit_in(trits[:, None], xp.asarray(_POWERS_OF_THREE)).astype(np.uint8)
    digits = digits.reshape(len(records), TRITS_PER_BYTE * len(storage.trit_bytes))
    return np.concatenate([records, words.view(np.uint8), digits], axis=1)


def _contract(storage: Storage, expanded: Array) -> Array:
    """The inverse of `_expand`."""
    xp, records = module_of(expanded), expanded[:, : storage.size].copy()
    if storage.gray_words:
        words = expanded[:, storage.size : storage.digits_start].copy().view("<u2")
        records[:, xp.asarray(_gray_bytes(storage))] |= gray_coded(words).view(np.uint8)
    if storage.trit_bytes:
        digits = expanded[:, storage.digits_start :].reshape(len(expanded), TRITS_PER_BYTE, len(storage.trit_bytes))
        numbers = (digits * xp.asarray(_POWERS_OF_THREE[::-1].copy())).sum(axis=1)
        records[:, xp.asarray(storage.trit_bytes)] = base3_byte(numbers).astype(np.uint8)
    return records
