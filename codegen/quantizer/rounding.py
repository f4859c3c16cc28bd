"""Rounds targets to a format's levels: chooses signs, variants and codes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from qgen.codegen.language.expressions import Array
from qgen.codegen.language.fields import split_joined
from qgen.codegen.language.spec import Spec
from qgen.codegen.quantizer.nearest import GridMatcher, ScalarMatcher, cheapest_of_odd

_MOST_VARIANTS = 16  # that are tried


class Rounder:
    """Targets and weights are float32 [weights of a group, groups]. `pinned` fields keep the given raw values."""

    def __init__(self, xp: Any, spec: Spec, pinned: Mapping[str, int]) -> None:
        self._xp, self._spec, book = xp, spec, spec.codebook
        variants = np.arange(len(book.levels))
        for name, raw in split_joined(book.variant_fields, variants.copy()).items():
            variants[raw != pinned[name] if name in pinned else raw >= spec.fields[name].choices] = -1
        variants = variants[variants >= 0]
        self._variants = variants[np.linspace(0, len(variants) - 1, min(len(variants), _MOST_VARIANTS)).astype(int)]
        # Levels with a sign of their own come last: where there is a choice, they would only upset a parity.
        is_negative = book.levels < (book.levels.max() <= 0)
        codes = book.storable_codes[is_negative[0, book.storable_codes].any(axis=1).argsort(kind="stable")]
        levels = book.levels[self._variants][:, codes].astype(int)
        levels = np.abs(levels) if spec.signs else levels
        self._matchers = [_matcher(xp, spec, codes, variant) for variant in levels]
        self._is_negative = xp.asarray(is_negative.reshape(-1, book.width))
        self.values = np.unique(np.concatenate([levels, -levels]) if spec.signs else levels)
        self.is_grid, self.rms = book.width > 1, float(np.sqrt(np.square(levels).mean()))
        entries = {tuple(entry) for entry in levels.reshape(-1, book.width)[:4096].tolist()}
        self.is_symmetric = bool(spec.signs) or all(tuple(-level for level in entry) in entries for entry in entries)

    def levels(self, targets: Any, weights: Any) -> Any:
        """With each group, or part of one, free to choose its variant."""
        targets, negative = self._without_signs(targets, weights)
        best, *others = (matcher.levels(matcher.nearest(targets, weights)) for matcher in self._matchers)
        if others:
            unit = math.gcd(len(targets), *(field.per or 0 for field in self._spec.codebook.variant_fields))
            least = _errors(best, targets, weights, unit)
            for levels in others:
                errors = _errors(levels, targets, weights, unit)
                best = best + (levels - best) * (errors < least).repeat(unit, axis=0)
                least = self._xp.minimum(least, errors)
        return best if negative is None else best * (1 - 2 * negative.view(np.int8))

    def raws(self, targets: Any, weights: Any, importance: Any, columns: int) -> dict[str, Any]:
        """The fields of `level` and the signs, as [rows, values]. `importance` sets the groups against each other."""
        xp, book, signs = self._xp, self._spec.codebook, self._spec.signs
        targets, negative = self._without_signs(targets, weights)
        cells = [matcher.nearest(targets, weights) for matcher in self._matchers]
        options = [
            matcher.codes.take(found).T.reshape(-1, columns // book.width)
            for matcher, found in zip(self._matchers, cells, strict=True)
        ]
        codes, unit = options[0], math.lcm(book.width, *(field.per or columns for field in book.variant_fields))
        choice = xp.zeros((len(codes), columns // unit), np.intp)
        if len(options) > 1:
            misses = [matcher.levels(found) - targets for matcher, found in zip(self._matchers, cells, strict=True)]
            errors = [
                (miss * miss * weights * importance).T.reshape(len(codes), -1, unit).sum(axis=2) for miss in misses
            ]
            choice = xp.stack(errors).argmin(axis=0)
            for index, option in enumerate(options):
                codes = xp.where((choice == index).repeat(unit // book.width, axis=1), option, codes)
        variants, raws = xp.asarray(self._variants).take(choice), split_joined(book.code_fields, codes)
        for name, raw in split_joined(book.variant_fields, variants).items():
            raws[name] = raw.repeat(unit // (self._spec.fields[name].per or columns), axis=1)
        if signs:
            entries = codes + book.levels.shape[1] * variants.repeat(unit // book.width, axis=1)
            bits = negative.T.reshape(-1, columns) ^ self._is_negative.take(entries, axis=0).reshape(-1, columns)
            if signs.parity:
                costs = (weights * targets).T.reshape(-1, signs.field.bits + 1).T
                bits ^= cheapest_of_odd(bits.reshape(-1, len(costs)).T, costs, len(costs)).T.reshape(bits.shape)
            runs = bits.reshape(len(codes), -1, signs.field.per)
            raws[signs.field.name] = (runs[..., : signs.field.bits] << xp.arange(signs.field.bits)).sum(axis=2)
        return raws

    def _without_signs(self, targets: Any, weights: Any) -> tuple[Any, Any]:
        """Under parity, the weight that costs least takes the wrong sign, and so becomes a negative target."""
        if not (signs := self._spec.signs):
            return targets, None
        negative, sizes = targets < 0, abs(targets)
        if not signs.parity:
            return sizes, negative
        flipped = cheapest_of_odd(negative, weights * sizes, signs.field.bits + 1)
        return sizes * (1 - 2 * flipped.view(np.int8)), negative ^ flipped


def _errors(levels: Any, targets: Any, weights: Any, unit: int) -> Any:
    misses = levels - targets
    return (misses * misses * weights).reshape(-1, unit, targets.shape[1]).sum(axis=1)


def _matcher(xp: Any, spec: Spec, codes: Array, levels: Array) -> ScalarMatcher | GridMatcher:
    words = _gray_words(spec)
    if words is None:  # of codes that mean the same, the first will do
        first = np.sort(np.unique(levels.astype(np.int8).view(f"u{levels.shape[1]}"), return_index=True)[1])
        codes, levels = codes[first], levels[first]
    return GridMatcher(xp, codes, levels) if levels.shape[1] > 1 else ScalarMatcher(xp, codes, levels, words)


def _gray_words(spec: Spec) -> Array | None:
    """[words, codes]: the places of each word's codes, if words are made of scalar codes alike in every group."""
    field, *others = spec.codebook.code_fields
    group, storage = spec.group_size(spec.block), spec.storage
    words = (storage.positions[field.name] - 8 * storage.size) // 16
    if others or spec.codebook.width > 1 or (words != words[:, :1]).any() or words.size != 16 * len(storage.gray_words):
        return None
    groups = words[:, 0].reshape(-1, group)
    order = np.argsort(groups[0], kind="stable")
    runs = groups[:, order].reshape(-1, 16 // field.bits) if group * field.bits % 16 == 0 == 16 % field.bits else None
    is_alike = runs is not None and runs.min() >= 0 and (runs == runs[:, :1]).all()
    return order.reshape(-1, 16 // field.bits) if is_alike else None
