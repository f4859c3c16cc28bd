"""Rounds targets to a format's levels: chooses signs, variants and codes."""

import math
from collections.abc import Sequence

import numpy as np

from qgen.codegen.language.codebook import Codebook
from qgen.codegen.language.expressions import Array
from qgen.codegen.language.fields import split_joined
from qgen.codegen.language.spec import Signs, Spec
from qgen.codegen.quantizer.arrays import Module, where
from qgen.codegen.quantizer.nearest import GridMatcher, ScalarMatcher, cheapest_of_odd

MOST_VARIANTS = 16  # that are tried


def tried_variants(book: Codebook) -> Array:
    """All variants that can be stored, or as many as are tried, evenly spaced."""
    variants = np.arange(len(book.levels))
    raws = split_joined(book.variant_fields, variants)
    for field in book.variant_fields:
        variants = np.where(raws[field.name] < field.choices, variants, -1)
    variants = variants[variants >= 0]
    tried: Array = variants[np.linspace(0, len(variants) - 1, min(len(variants), MOST_VARIANTS)).astype(int)]
    return tried


class Rounder:
    """Targets and importance are float32 [weights of a group, groups].

    Targets are in units of each group's scale, so `stakes`, the squares of the scales, make groups' errors comparable.
    """

    def __init__(self, xp: Module, spec: Spec) -> None:
        self._xp, self._spec, book = xp, spec, spec.codebook
        self._variants = tried_variants(book)
        # Where two codes differ only in their signs, the one without negative levels is taken: it upsets no parity.
        is_negative = book.levels < (book.levels.max() <= 0)
        codes = book.storable_codes[is_negative[0, book.storable_codes].any(axis=1).argsort(kind="stable")]
        levels = book.levels[self._variants][:, codes].astype(int)
        levels = np.abs(levels) if spec.signs else levels
        self._matchers = [_matcher(xp, spec, codes, variant) for variant in levels]
        self._is_negative = xp.asarray(is_negative.reshape(-1, book.width))
        values = np.unique(np.concatenate([levels, -levels]) if spec.signs else levels)
        self.lowest, self.highest = float(values[0]), float(values[-1])
        self.step = max(self.highest - self.lowest, 1) / max(len(values) - 1, 1)  # between levels, on average
        self.is_grid, self.mean = book.width > 1, 0.0 if spec.signs else float(levels.mean())
        self.variance = float(np.square(levels - self.mean).mean())
        # A grid is dense if it has many levels for its reach. Clipping then costs more than rounding, as for scalars.
        per_weight = len(codes) ** (1 / book.width) * (2 if spec.signs else 1)
        self.is_dense = per_weight * self.variance > 0.75 * (self.highest - self.lowest) ** 2
        used_signs = is_negative[self._variants][:, codes]
        self._levels_upset_parity = bool(spec.signs and spec.signs.parity and used_signs.any() != used_signs.all())
        entries = levels.reshape(-1, book.width)[:4096]
        self.variants_differ = len(levels) == 1 or _mostly_differ(levels[0][:4096], levels[1:, :4096])
        self.differs_from_its_mirror = not spec.signs and _mostly_differ(entries, -entries)
        self.is_symmetric = bool(spec.signs) or _are_mirrored(entries, 0)
        self.is_symmetric_about_its_middle = self.is_symmetric or _are_mirrored(entries, values[0] + values[-1])

    def levels(self, targets: Array, importance: Array, stakes: Array | None, span: int) -> Array:
        """The nearest levels. Without `stakes`, a group chooses its variant even if it shares it with other groups."""
        if self._levels_upset_parity:
            return self.raws(targets, importance, self._xp.ones_like(targets[0]) if stakes is None else stakes, span)[1]
        targets, negative = self._without_signs(targets, importance)
        options = [matcher.levels(matcher.nearest(targets, importance)) for matcher in self._matchers]
        best, unit = options[0], self._variant_unit(span)
        if len(options) > 1 and stakes is not None and len(targets) % unit:
            best = self._shared_choice(options, targets, importance * stakes, span)[1]
        elif len(options) > 1:
            unit = math.gcd(len(targets), unit)
            least = _errors(best, targets, importance, unit)
            for option in options[1:]:
                errors = _errors(option, targets, importance, unit)
                best = best + (option - best) * (errors < least).repeat(unit, axis=0)
                least = self._xp.minimum(least, errors)
        return _negated(best, negative)

    def raws(self, targets: Array, importance: Array, stakes: Array, span: int) -> tuple[dict[str, Array], Array]:
        """The fields of `level` and the signs, as [spans, values], and the levels that they give."""
        signs = self._spec.signs
        if not signs:
            raws, levels, _ = self._unsigned_raws(targets, importance, stakes, span)
            return raws, levels
        sizes, negative = abs(targets), targets < 0
        if signs.parity:
            bits = negative
            if self._levels_upset_parity:  # a first search tells which weights get levels with a sign of their own
                bits = negative ^ self._unsigned_raws(sizes, importance, stakes, span)[2]
            sizes, negative = _with_even_parity(sizes, negative, bits, importance, signs)
        raws, levels, is_negative = self._unsigned_raws(sizes, importance, stakes, span)
        if self._levels_upset_parity:
            negative = negative ^ cheapest_of_odd(
                negative ^ is_negative, importance * sizes * levels, signs.field.bits + 1
            )
        runs = (negative ^ is_negative).T.reshape(targets.size // span, -1, signs.field.bits + signs.parity)
        raws[signs.field.name] = (runs[..., : signs.field.bits] << self._xp.arange(signs.field.bits)).sum(axis=2)
        return raws, _negated(levels, negative)

    def _unsigned_raws(
        self, targets: Array, importance: Array, stakes: Array, span: int
    ) -> tuple[dict[str, Array], Array, Array]:
        """The fields of `level`, and its values. With signs these are sizes, and the last array marks negative ones."""
        xp, book = self._xp, self._spec.codebook
        matches = [(matcher, matcher.nearest(targets, importance)) for matcher in self._matchers]
        options = [matcher.codes.take(cells).T.reshape(-1, span // book.width) for matcher, cells in matches]
        codes, unit = options[0], self._variant_unit(span)
        levels = [matcher.levels(cells) for matcher, cells in matches]
        choice, best = xp.zeros((len(codes), span // unit), np.intp), levels[0]
        if len(options) > 1:
            choice, best = self._shared_choice(levels, targets, importance * stakes, span)
            for index, option in enumerate(options[1:], 1):
                codes = where((choice == index).repeat(unit // book.width, axis=1), option, codes)
        variants, raws = xp.asarray(self._variants).take(choice), split_joined(book.code_fields, codes)
        for name, raw in split_joined(book.variant_fields, variants).items():
            raws[name] = raw.repeat(unit // (self._spec.fields[name].per or span), axis=1)
        if not self._spec.signs:
            return raws, best, xp.zeros(1, bool)
        entries = codes + book.levels.shape[1] * variants.repeat(unit // book.width, axis=1)
        return raws, best, self._is_negative.take(entries, axis=0).reshape(-1, len(targets)).T

    def _variant_unit(self, span: int) -> int:
        """How many weights choose a variant together."""
        book = self._spec.codebook
        return math.lcm(book.width, *(field.per or span for field in book.variant_fields))

    def _shared_choice(
        self, options: Sequence[Array], targets: Array, importance: Array, span: int
    ) -> tuple[Array, Array]:
        """The index of the variant that leaves the least error, as [spans, choices], and the levels that it gives."""
        unit, best = self._variant_unit(span), options[0]
        errors = [((levels - targets) ** 2 * importance).T.reshape(-1, unit).sum(axis=1) for levels in options]
        choice = self._xp.stack(errors).argmin(axis=0)
        of_each_weight = choice.astype(np.uint8).repeat(unit).reshape(-1, len(targets)).T.copy()
        for index, option in enumerate(options[1:], 1):
            best = best + (option - best) * (of_each_weight == index)
        return choice.reshape(-1, span // unit), best

    def _without_signs(self, targets: Array, importance: Array) -> tuple[Array, Array | None]:
        """The targets for the codebook, and which of them are to be negated."""
        if not (signs := self._spec.signs):
            return targets, None
        negative, sizes = targets < 0, abs(targets)
        return _with_even_parity(sizes, negative, negative, importance, signs) if signs.parity else (sizes, negative)


def _with_even_parity(
    sizes: Array, negative: Array, bits: Array, importance: Array, signs: Signs
) -> tuple[Array, Array]:
    """Where the sign bits have odd parity, the weight that costs least takes the wrong sign, and a negative size."""
    flipped = cheapest_of_odd(bits, importance * sizes, signs.field.bits + 1)
    return _negated(sizes, flipped), negative ^ flipped


def _negated(array: Array, negative: Array | None) -> Array:
    return array if negative is None else array * (1 - 2 * negative.view(np.int8))


def _mostly_differ(entries: Array, others: Array) -> bool:
    """Whether the others add at least half as many entries again."""
    both = np.concatenate([entries, others.reshape(-1, entries.shape[1])])
    return len(np.unique(both, axis=0)) >= 1.5 * len(np.unique(entries, axis=0))


def _are_mirrored(entries: Array, twice_the_middle: int) -> bool:
    return np.array_equal(np.unique(entries, axis=0), np.unique(twice_the_middle - entries, axis=0))


def _errors(levels: Array, targets: Array, importance: Array, unit: int) -> Array:
    misses = levels - targets
    errors: Array = (misses * misses * importance).reshape(-1, unit, targets.shape[1]).sum(axis=1)
    return errors


def _matcher(xp: Module, spec: Spec, codes: Array, levels: Array) -> ScalarMatcher | GridMatcher:
    words = _gray_words(spec)
    if words is None:  # only the first of several codes with the same levels is kept
        first = np.sort(np.unique(levels.astype(np.int8).view(f"u{levels.shape[1]}"), return_index=True)[1])
        codes, levels = codes[first], levels[first]
    return GridMatcher(xp, codes, levels) if levels.shape[1] > 1 else ScalarMatcher(xp, codes, levels, words)


def _gray_words(spec: Spec) -> Array | None:
    """[words, codes]: the places in a group of the codes that share each Gray-coded word.

    None unless the words hold only scalar codes, and hold them in the same way in every group.
    """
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
