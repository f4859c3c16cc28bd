"""Moves raw field values in and out of stored records: blocks, or row headers."""

from collections.abc import Iterator, Mapping

import numpy as np

from qgen.codegen.codec.modules import module_of
from qgen.codegen.language.codings import TRITS_PER_BYTE, base3_byte, gray_coded, gray_decoded, trit_in
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.storage import Storage

_POWERS_OF_THREE = 3 ** np.arange(TRITS_PER_BYTE)


def gather(storage: Storage, records: Array) -> dict[str, Array]:
    """Reads each field's raw values, unsigned [records, values], from records that are uint8 [records, size]."""
    expanded = _expand(storage, records)
    raws = {}
    for name, positions in storage.positions.items():
        dtype = np.min_scalar_type((1 << positions.shape[1]) - 1)
        raws[name] = np.zeros((len(records), len(positions)), dtype)
        for low, mask, byte, shift in _runs(positions):
            raws[name] |= (expanded.take(byte, axis=1) >> shift & mask).astype(dtype, copy=False) << low
    return raws


def scatter(storage: Storage, raws: Mapping[str, Array], count: int) -> Array:
    """The inverse of `gather`. Bits that no field claims are zero, and a Gray-coded word's parity is made even."""
    xp = module_of(next(iter(raws.values())))
    bits = xp.zeros((8 * storage.expanded_size, count), np.uint8)
    for name, positions in storage.positions.items():
        raw = raws[name].T.astype(np.min_scalar_type((1 << positions.shape[1]) - 1), order="C")
        for bit in range(positions.shape[1]):
            bits[xp.asarray(positions[:, bit])] = (raw >> bit & 1).astype(np.uint8)
    expanded = bits[::8].copy()
    for bit in range(1, 8):
        expanded |= bits[bit::8] << bit
    return _contract(storage, expanded.T)


def _runs(positions: Array) -> Iterator[tuple[int, int, Array, Array]]:
    """Cuts a field's bits into runs that lie side by side within one byte, in every one of its values.

    Each run comes as its lowest bit in the value, its mask, and for each value its byte and its shift there.
    """
    breaks = ((np.diff(positions) != 1) | (positions[:, 1:] % 8 == 0)).any(axis=0)
    starts = [0, *(np.flatnonzero(breaks) + 1).tolist()]
    for low, high in zip(starts, [*starts[1:], positions.shape[1]], strict=True):
        yield low, (1 << (high - low)) - 1, positions[:, low] // 8, (positions[:, low] % 8).astype(np.uint8)


def _gray_bytes(storage: Storage) -> list[int]:
    return [word + byte for word in storage.gray_words for byte in (0, 1)]


def _expand(storage: Storage, records: Array) -> Array:
    """Appends the decoded Gray words and base-3 digits, which gives the expanded records of language/storage.py."""
    if storage.expanded_size == storage.size:
        return records
    words = gray_decoded(records.take(_gray_bytes(storage), axis=1).view("<u2"))
    digits = trit_in(records.take(storage.trit_bytes, axis=1)[..., None], _POWERS_OF_THREE).astype(np.uint8)
    digits = digits.reshape(len(records), TRITS_PER_BYTE * len(storage.trit_bytes))
    return np.concatenate([records, words.view(np.uint8), digits], axis=1)


def _contract(storage: Storage, expanded: Array) -> Array:
    """The inverse of `_expand`."""
    xp, records = module_of(expanded), expanded[:, : storage.size].copy()
    if storage.gray_words:
        words = expanded[:, storage.size : storage.digits_start].copy().view("<u2")
        records[:, xp.asarray(_gray_bytes(storage))] |= gray_coded(words).view(np.uint8)
    if storage.trit_bytes:
        digits = expanded[:, storage.digits_start :].reshape(len(expanded), len(storage.trit_bytes), TRITS_PER_BYTE)
        numbers = (digits * xp.asarray(_POWERS_OF_THREE[::-1].copy())).sum(axis=2)
        records[:, xp.asarray(storage.trit_bytes)] = base3_byte(numbers).astype(np.uint8)
    return records
