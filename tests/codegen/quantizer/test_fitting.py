"""Learning tables, and writing them into a spec. tests/cli/test_fit.py has the command."""

import numpy as np
import pytest

import qgen
from qgen.codegen.language import limits
from qgen.codegen.quantizer.fitting.learning import learn
from qgen.codegen.quantizer.fitting.samples import Rows
from qgen.codegen.quantizer.fitting.tables import Learnable
from qgen.codegen.quantizer.fitting.text import check_room, fitted_text


def layer(seed, rows=64):
    """With heavier tails than a Gaussian, and an uneven importance, as real layers have."""
    rng = np.random.default_rng(seed)
    return Rows("w", (0.02 * rng.standard_t(6, (rows, 512))).astype(np.float32), rng.lognormal(0, 1, 512))


def spec(lines):
    return qgen.parse_format(f"format S; {lines}".replace(";", "\n"))


def fitted(fmt, layers):
    return qgen.parse_format(fitted_text(fmt, learn(Learnable(fmt), layers).values, "FITTED", "A note."))


def error(fmt, rows):
    _, values, importance = rows
    misses = fmt.dequantize(fmt.quantize(values, importance)) - values
    return np.sqrt((importance * misses**2).sum() / (importance * values**2).sum())


@pytest.mark.parametrize(("name", "ratio"), [("IQ4_NL", 0.99), ("IQ2_XXS", 0.96)])
def test_a_fitted_table_beats_the_built_in_one_on_other_layers(name, ratio):
    fmt = qgen.load_format(name)
    ours = fitted(fmt, [layer(seed) for seed in range(6)])
    assert (ours.bits_per_weight, ours.codebook.is_float) == (fmt.bits_per_weight, False)
    assert all(error(ours, layer(seed)) < ratio * error(fmt, layer(seed)) for seed in (10, 11))


def test_two_bits_for_a_gaussian_find_lloyd_and_maxs_levels():
    fmt = spec("block 256; table t = [-3.0, -2, 0, 0.1]; field c u2 per 1; scale 1; level t[c]")
    ours = fitted(fmt, [Rows("w", np.random.default_rng(0).normal(size=(256, 256)), None)])
    np.testing.assert_allclose(np.sort(ours.codebook.levels.ravel()), [-1.510, -0.453, 0.453, 1.510], atol=0.025)


def test_importance_decides_whose_levels_are_learnt():
    fmt, rng = spec("block 16; table t = [-0.1, 0.1]; field c u1 per 1; scale 1; level t[c]"), np.random.default_rng(0)
    values = rng.choice([-1, 1], (64, 16)) * np.repeat([1, 3], 8)
    for importance, level in ((np.repeat([9, 1], 8), 1.2), (np.repeat([1, 9], 8), 2.8)):
        np.testing.assert_allclose(abs(fitted(fmt, [Rows("w", values, importance)]).codebook.levels), level, rtol=0.01)


def test_a_rotated_format_learns_from_the_rotated_weights():
    fmt = spec("block 32; rotate hadamard 32; table t = [-0.1, 0.1]; field c u1 per 1; scale 1; level t[c]")
    values = fmt.rotate(np.random.default_rng(0).choice([-2, 3], (64, 32)))
    np.testing.assert_allclose(fitted(fmt, [Rows("w", values, None)]).codebook.levels.ravel(), [-2, 3], rtol=1e-3)


SCALAR, GRID = "field d f16 per 32; field c u2 per 1", "field d f16 per 32; field c u4 per 2"
KINDS = {  # each with the share of its error that may remain
    "small integers": (f"table t = [0, 0, 0, 1]; {SCALAR}; scale d; level t[c]", 0.6),
    "a grid of zeros": ("table t[n < 128, j < 2] = 0; field d f16; field c u7 per 2; scale d; level t[c]", 0.155),
    "a grid of floats": (f"table t[n < 16, j < 2] = n / (j + 1) - 5; {GRID}; scale d; level t[c]", 0.6),
    "levels at the end of an int8": (
        f"table t = [-128, -127, 100, 123]; {SCALAR}; field k u1 per 32; scale d; level t[c] + 4*k",
        0.75,
    ),
    "signs": (f"table t = [1, 2, 3, 4]; {SCALAR}; field s u7 per 8; scale d; level abs(t[c]); signs parity s", 0.95),
    "a sum of two grids": (
        "table t[n < 4, j < 2] = 4*n - 8 + j; table u[n < 4, j < 2] = n; field d f16 per 32;"
        "field a u2 per 2; field b u2 per 2; scale d; level t[a] + u[b]",
        0.85,
    ),
    "one table twice": (
        "table t = [-9, -8, 8, 9]; field d f16 per row; field a u2 per 1; field b u2 per 1;"
        "scale d; level 4*t[a] + t[b]",
        0.5,
    ),
    "the scale's": (
        "table t = [0.97, 0.98, 0.99, 1]; field d f16; field s u2 per 16; field c i4 per 1; scale d * t[s]; level c",
        0.8,
    ),
    "the offset's": (
        "table t = [0.0, 1.0]; field m u1; field c u4 per 1; scale 0.01; level c; offset t[m]",
        0.3,
    ),
}


@pytest.mark.parametrize(("lines", "ratio"), KINDS.values(), ids=KINDS)
def test_any_table_is_learnt_and_keeps_its_type(lines, ratio):
    fmt = spec(f"block 256; {lines}")
    ours = fitted(fmt, [layer(0, rows=16)])
    assert error(ours, layer(1)) < ratio * error(fmt, layer(1))
    assert [ours.tables[name].values.dtype for name in fmt.tables] == [own.values.dtype for own in fmt.tables.values()]


def test_a_table_that_cannot_be_bettered_stays():
    fmt = spec("block 16; table t = [-1, 2]; field c u1 per 1; scale 1; level t[c]")
    learnt = learn(Learnable(fmt), [Rows("w", np.random.default_rng(0).choice([-1.2, 2.3], (32, 16)), None)])
    assert (learnt.values["t"].ravel().tolist(), learnt.error) == ([-1, 2], learnt.error_before)


UNTIDY = """
# First.
table used = [1,  # one
  # between
  2]  # two
table order = "or#der"  # a file
table idle = [7]
format OLD # the name
id 1234 # the id
block 16
table grid[n < 2, j < 2] = used[n] + j  # the grid
table places[n < 2, j < 1] = 1 - n
table steps = [3, 4]
table after[n < 2, j < 1] = steps[n] // 2
field grid_values u1 per 2
field s u1
scale steps[s] * (after[s] & 3)
level grid[order[grid_values]]
# Last."""
TIDIED = """
# First.
# A note.
# one
# between
# two
table order = [1, 0]  # a file
table idle = [7]
format NEW  # the name
# the id
block 16
table grid_values1 = [5, 6, -7, 8]  # the grid
table grid[n < 2, j < 2] = grid_values1[2*n + j]
table places[n < 2, j < 1] = 1 - n
table steps = [30, 40]
table after = [1, 2]
field grid_values u1 per 2
field s u1
scale steps[s] * (after[s] & 3)
level grid[order[grid_values]]
# Last.
"""


def test_the_text_keeps_every_comment_and_needs_no_file():
    fmt = qgen.parse_format(UNTIDY, {"or#der": np.array([1, 0])})
    values = {"grid": np.array([[5, 6], [-7, 8]]), "steps": np.array([[30], [40]])}
    assert Learnable(fmt).given.keys() == values.keys()
    assert fitted_text(fmt, values, "NEW", "A note.") == TIDIED
    again = qgen.parse_format(TIDIED)
    assert qgen.parse_format(fitted_text(again, values, "NEW", "Again.")).means_the_same(again)


def test_the_tables_that_a_refusal_promises_room_for_fit():
    for entry, count in (("n % 99", 20_000), ("n / 3", 9_000)):
        lines = f"block 16; table t[n < {count // 8}, j < 8] = {entry}; field c u4 per 8; scale 1; level t[c]"
        check_room(Learnable(spec(lines)), "N", "")


MANY = [f"t{number}" for number in range(limits.TABLES // 2 + 1)]
REFUSED = {
    "no table": ("field c i4 per 1; scale 1; level c", r"n - 8` and `level steps\[c \+ 8\]`"),
    "an index": ("table t = [0, 1]; field c u1 per 1; scale 1; level t[c] & 1", "the values of t go into an index"),
    "a divisor": ("table t = [1, 2]; field c u1 per 1; scale 1; level 1 / t[c]", "only add, subtract, multiply"),
    "a layout": (
        "table t = [0, 1]; field c u1 per 1; scale 1; level t[c]; layout 2 bytes; c[i] at t[i // 8] bit i % 8",
        "no table that can be fitted",
    ),
    "too long": ("table t[n < 4096, j < 4] = n / 7; field c u12 per 4; scale 1; level t[c]", "take fewer entries"),
    "too many": (
        "".join(f"table {name}[n < 2, j < 2] = n;" for name in MANY)
        + f"field c u1 per 2; scale 1; level {'+'.join(f'{name}[c]' for name in MANY)}",
        "which makes 18, and a spec has at most 16",
    ),
    "too few weights": ("table t[n < 256, j < 8] = 1; field c u8 per 8; scale 1; level t[c]", "only 448 weights"),
}


@pytest.mark.parametrize(("lines", "cause"), REFUSED.values(), ids=REFUSED)
def test_refusals(lines, cause):
    with pytest.raises(qgen.Error, match=cause):
        check_room(tables := Learnable(spec(f"block 16; {lines}")), "N", "")
        learn(tables, [layer(0, rows=1)])
