"""Seeded families of ordinary specs, and plain rounding into their fields. None of this uses the quantizer.

A spec is a way of writing a scale, a way of writing an offset and a kind of code. Plain rounding makes the levels cover
the weights, rounds each field once, and takes the nearest codes. Its arrays hold one number for each weight.
"""

import random
import re
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain

import ml_dtypes
import numpy as np

BLOCK, COLUMNS = 256, 512
BELL = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]

# The code's type, `level`, and the level of each raw code.
CODES = {
    "u2": ("u2", "code", range(4)),
    "u4": ("u4", "code", range(16)),
    "u7": ("u7", "code", range(128)),
    "i3": ("i3", "code", [*range(4), *range(-4, 0)]),
    "i4": ("i4", "code", [*range(8), *range(-8, 0)]),
    "i8": ("i8", "code", [*range(128), *range(-128, 0)]),
    "centred": ("u5", "code - 16", range(-16, 16)),
    "odd": ("u3", "2*code - 7", range(-7, 8, 2)),
    "bell": ("u4", "bell[code]", BELL),
}

# The expression; the fields in the order in which they are rounded; and the form that lacks a field which can be zero.
# A field is `name type span = what it is rounded from`, and its span is fine (F) or coarse (C).
# S and M are the wanted scale and offset, and top, bottom and peak take extremes over the field's span.
SCALES = {
    "float": ("d", ["d f16 F = S"], None),
    "single": ("d", ["d f32 F = S"], None),
    "negated": ("-d / 4", ["d f16 F = -4*S"], None),
    "inverse": ("1 / d", ["d f16 F = 1/S"], None),
    "absolute": ("abs(d)", ["d f16 F = S"], None),
    "power of two": ("pow2(s - 24)", ["s u5 F = ceil(log2(S)) + 24"], None),
    "steps": ("d * s", ["d f16 C = top(S)/63", "s u6 F = S/d"], None),
    "few steps": ("d * s", ["d f16 C = top(S)/7", "s u3 F = ceil(S/d - 0.01)"], None),
    "signed steps": ("d * s", ["d f16 C = top(S)/31", "s i6 F = S/d"], None),
    "centred steps": ("d * (s - 8)", ["d f16 C = top(S)/7", "s u4 F = S/d + 8"], "coarse float"),
    "from one": ("d * (s + 1)", ["d f16 C = top(S)/2", "s u1 F = ceil(S/d - 1.01)"], "coarse float"),
    "narrow": ("d * (1 + s/64)", ["d f16 C = top(S)/(1 + 7/64)", "s u3 F = 64*(S/d - 1)"], "coarse float"),
    "written out": ("d*s + d", ["d f16 C = top(S)/16", "s u4 F = S/d - 1"], "coarse float"),
    "halved": ("d * pow2(-s)", ["d f16 C = top(S)", "s u2 F = floor(log2(d/S))"], "coarse float"),
    "divided": ("d / (1 + s)", ["d f16 C = top(S)", "s u2 F = floor(d/S - 1)"], "coarse float"),
    "coarse float": ("d", ["d f16 C = top(S)"], None),
    "fp8": ("d * s", ["d f32 C = top(S)/448", "s ue4m3 F = S/d"], None),
    "two floats": ("d * s", ["d f32 C = top(S)", "s f16 F = S/d"], None),
    "two exponents": (
        "pow2(t - s - 24)",
        ["t u5 C = ceil(log2(top(S))) + 24", "s u1 F = floor(t - 24 - log2(S))"],
        None,
    ),
    "three factors": ("d * t * s", ["d f16 row = top(S)/225", "t u4 C = ceil(top(S)/d/15)", "s u4 F = S/d/t"], None),
    "with a base": ("d*s + b", ["b f16 C = bottom(S)", "d f16 C = top(S - b)/7", "s u3 F = (S - b)/d"], "few steps"),
    "signed with a base": (
        "b + d*s",
        ["b f16 C = (top(S) + bottom(S))/2", "d f16 C = top(abs(S - b))/31", "s i6 F = (S - b)/d"],
        "signed steps",
    ),
    "a base inside": (
        "d * (s + b)",
        ["d f16 C = (top(S) - 0.99*bottom(S))/7", "b f16 C = bottom(S)/d", "s u3 F = S/d - b"],
        "few steps",
    ),
    "between two": ("b + (d - b)*s/3", ["b f16 C = bottom(S)", "d f16 C = top(S)", "s u2 F = 3*(S - b)/(d - b)"], None),
    "a sum of floats": ("d + b", ["b f16 C = bottom(S)", "d f16 F = S - b"], "float"),
}

# Here `scale` is the stored scale. A form with a zero point z covers a range that holds 0.
OFFSETS = {
    "none": (None, [], None),
    "float": ("m", ["m f16 F = M"], "none"),
    "negated": ("-m", ["m f32 F = -M"], "none"),
    "steps": ("-e * m", ["e f16 C = -peak(M)/63", "m u6 F = -M/e"], "none"),
    "signed steps": ("e * m", ["e f16 C = peak(M)/31", "m i6 F = M/e"], "none"),
    "few steps": ("e * m", ["e f16 C = peak(M)/3", "m u2 F = M/e"], "none"),
    "fixed steps": ("m / 256", ["m i6 F = 256*M"], "none"),
    "with a base": ("e*m + c", ["c f16 C = bottom(M)", "e f16 C = top(M - c)/3", "m u2 F = (M - c)/e"], "few steps"),
    "a centre": ("m - 3*({scale})", ["m f16 F = M + 3*scale"], None),
    "zero point": ("-({scale}) * z", ["z u4 F = -M/scale"], "none"),
    "signed zero point": ("({scale}) * z", ["z i5 F = M/scale"], "none"),
    "zero point from one": ("-({scale}) * (z + 1)", ["z u4 F = -M/scale - 1"], None),
    "float zero point": ("-({scale}) * z", ["z f16 F = -M/scale"], "none"),
    "zero point in the level": ("level", ["z u4 F = -M/scale"], "none"),
    "zero point and a mean": ("m - ({scale}) * z", ["z u2 F = 0*M", "m f16 F = M"], "float"),
    "steps of the scale's float": ("d * m", ["m i8 F = M/d"], "none"),
}

# The same with float levels, the narrow float types, tables of floats and the operators on bits.
NARROW = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
NARROW = {kind: np.arange(256, dtype=np.uint8).view(dtype).astype(np.float64) for kind, dtype in NARROW.items()}
FP6 = np.arange(64, dtype=np.uint8).view(ml_dtypes.float6_e3m2fn).astype(np.float64)
TABLES = {"bell": BELL, "tiny": [level / 1e3 for level in BELL], "fp6": FP6.tolist(), "shares": [0.3, 0.55, 0.8, 1.0]}
FLOAT_CODES = {
    "e4m3": ("e4m3", "code", NARROW["e4m3"]),
    "e5m2": ("e5m2", "code", NARROW["e5m2"]),
    "fp6": ("u6", "fp6[code]", FP6),
    "tiny": ("u4", "tiny[code]", TABLES["tiny"]),
    "halves": ("u4", "code - 7.5", np.arange(16) - 7.5),
    "inverses": ("i4", "8 / code", [np.nan, *(8 / code for code in (*range(1, 8), *range(-8, 0)))]),
    "shuffled": ("u3", "((code ^ code >> 1) << 1 | 1) - 8", [-7, -5, -1, -3, 5, 7, 3, 1]),
}
FLOAT_SCALES = {
    "microscaling": ("pow2(s - 127)", ["s u8 F = ceil(log2(S)) + 127"], None),
    "bf16": ("d", ["d bf16 F = S"], None),
    "bf16 steps": ("d * s", ["d bf16 C = top(S)/63", "s u6 F = S/d"], None),
    "e4m3 steps": ("d * s", ["d f32 C = top(S)/448", "s e4m3 F = S/d"], None),
    "e5m2 steps": ("d * s", ["d bf16 C = top(S)/57344", "s e5m2 F = S/d"], None),
    "listed steps": ("d * shares[s]", ["d f32 C = top(S)", "s u2 F = ceil(4*S/d - 1.2)"], None),
    "shifted steps": ("d * (1 << s)", ["d f32 C = top(S)/8", "s u2 F = ceil(log2(S/d) - 0.01)"], None),
    "joined steps": ("d * (s << 1 | 1)", ["d f32 C = top(S)/31", "s u4 F = (S/d - 1)/2"], None),
}
FLOAT_OFFSETS = {
    "bf16": ("m", ["m bf16 F = M"], "none"),
    "e4m3": ("m", ["m e4m3 F = M"], "none"),
    "e5m2 steps": ("e * m", ["e bf16 C = peak(M)/57344", "m e5m2 F = M/e"], "none"),
}
_CODES, _SCALES, _OFFSETS = CODES | FLOAT_CODES, SCALES | FLOAT_SCALES, OFFSETS | FLOAT_OFFSETS

# Forms whose fields serve both: the scale, the offset and the fields. R is the range of the levels.
JOINT = {
    "ends": ("(hi - lo) / {R}", "lo", ["lo f16 F = M", "hi f16 F = M + R*S"]),
    "ends, from the top": ("(hi - lo) / {R}", "hi - (hi - lo)", ["lo f32 F = M", "hi f32 F = M + R*S"]),
    "ends and their middle": ("(hi - lo) / {R}", "(hi + lo)/2 - (hi - lo)/2", ["lo f16 F = M", "hi f16 F = M + R*S"]),
    "absolute range": ("abs(hi - lo) / {R}", "lo", ["lo f16 F = M", "hi f16 F = M + R*S"]),
    "a radius": ("2 * r / {R}", "c - r", ["r f16 F = R*S/2", "c f16 F = M + r"]),
    "stepped ends": (
        "e * (hi - lo) / {R}",
        "e * lo",
        ["e f16 C = top(maximum(abs(M), abs(M + R*S)))/127", "lo i8 F = M/e", "hi i8 F = (M + R*S)/e"],
    ),
    "ends with a float each": (
        "(f*hi - e*lo) / {R}",
        "e * lo",
        ["e f16 C = peak(M)/31", "f f16 C = peak(M + R*S)/31", "lo i6 F = M/e", "hi i6 F = (M + R*S)/f"],
    ),
}


def sample(kind, rows=8, seed=0):
    rng, shape = np.random.default_rng(seed), (rows, COLUMNS)
    values = {
        "gaussian": lambda: rng.standard_normal(shape),
        "heavy tails": lambda: rng.standard_t(3, shape),
        "skewed": lambda: rng.gamma(2, 1, shape) - 1,
        "shifted": lambda: rng.standard_normal(shape) + rng.normal(0, 3, (rows, COLUMNS // 64)).repeat(64, axis=1),
        "negative": lambda: rng.standard_normal(shape) - 5,
        "uneven": lambda: rng.standard_normal(shape) * rng.lognormal(0, 1, (rows, COLUMNS // 32)).repeat(32, axis=1),
    }[kind]()
    return (0.02 * values).astype(np.float32)


KINDS = ("gaussian", "heavy tails", "skewed", "shifted", "negative", "uneven")


@dataclass(frozen=True)
class Member:
    """`scale` is a key of SCALES, or of JOINT if `offset` is None. Spans are (fine, coarse)."""

    scale: str
    offset: str | None
    code: str
    scale_spans: tuple
    offset_spans: tuple
    rotation: int = 1

    def __str__(self):
        turn = f"; rotated by {self.rotation}" * (self.rotation > 1)
        return f"{self.scale} {self.scale_spans}; {self.offset} {self.offset_spans}; {self.code}" + turn

    @property
    def levels(self):
        """Those of the raw codes, with NaN for any that is not finite."""
        levels = np.array(_CODES[self.code][2])
        return levels if np.isfinite(levels).all() else np.where(np.isfinite(levels), levels, np.nan)

    @property
    def text(self):
        kind, level, _ = _CODES[self.code]
        scale, offset = self._expressions()
        lines = [f"field {name} {kind} per {per}" for name, kind, per, _ in chain(*self._fields())]
        lines += [f"table {name} = {values}" for name, values in TABLES.items() if f"{name}[" in level + scale]
        lines += [f"rotate hadamard {self.rotation}"] * (self.rotation > 1)
        lines += [f"level {level} - z"] if offset == "level" else [f"level {level}", f"offset {offset}" * bool(offset)]
        return "\n".join(["format F", f"block {BLOCK}", f"field code {kind} per 1", f"scale {scale}", *lines, ""])

    def without_a_field(self):
        if self.offset is None:
            return []
        scale, offset = _SCALES[self.scale][2], _OFFSETS[self.offset][2]
        return [replace(self, scale=scale)] * bool(scale) + [replace(self, offset=offset)] * bool(offset)

    def plainly_rounded(self, values):
        """The raw fields, for `Format.pack`."""
        turn = reduce(np.kron, [[[1, 1], [1, -1]]] * int(np.log2(self.rotation)), np.eye(1)) / self.rotation**0.5
        values = (values.reshape(-1, self.rotation) @ turn).reshape(values.shape)
        levels = self.levels[np.isfinite(self.levels)]
        (scale_text, offset_text), (scale_fields, offset_fields) = self._expressions(), self._fields()
        per = scale_fields[-1][2]
        low = _pooled(np.min, values, offset_fields[-1][2] if offset_fields else per)
        high = _pooled(np.max, values, offset_fields[-1][2] if offset_fields else per)
        if "zero point" in (self.offset or "") and self.offset != "float zero point":
            low, high = np.minimum(low, 0), np.maximum(high, 0)
        if offset_text:
            wanted = (high - low) / np.ptp(levels)
        else:
            wanted = np.maximum(high / levels.max(), low / levels.min() if levels.min() < 0 else 1e-6)
        names, raws = {"S": _pooled(np.max, wanted, per), "R": np.ptp(levels), "M": low}, {}
        _round(scale_fields, names, raws)
        names["scale"] = scale = _evaluate(scale_text, names)
        names["M"] = low - scale * levels.min()
        _round(offset_fields, names, raws)
        offset = -scale * names["z"] if offset_text == "level" else _evaluate(offset_text or "0", names)
        misses = scale[..., None] * self.levels + (offset - values)[..., None]
        return raws | {"code": np.nanargmin(np.abs(misses), axis=-1)}

    def _expressions(self):
        if self.offset is None:
            return [text.format(R=np.ptp(self.levels)) for text in JOINT[self.scale][:2]]
        scale, offset = _SCALES[self.scale][0], _OFFSETS[self.offset][0]
        return scale, offset and offset.format(scale=scale)

    def _fields(self):
        def parsed(lines, spans):
            parts = [re.fullmatch(r"(\w+) (\w+) (\w+) = (.*)", line).groups() for line in lines]
            return [(name, kind, dict(zip("FC", spans, strict=True)).get(at, at), how) for name, kind, at, how in parts]

        if self.offset is None:
            return parsed(JOINT[self.scale][2], self.scale_spans), []
        return parsed(_SCALES[self.scale][1], self.scale_spans), parsed(_OFFSETS[self.offset][1], self.offset_spans)


def member(seed):
    """Consecutive seeds go through every scale and every offset, since their counts have no common factor."""
    rng, scales = random.Random(seed), [*SCALES, *JOINT, "float"]
    scale, offset = scales[seed % len(scales)], list(OFFSETS)[seed % len(OFFSETS)]
    if scale in JOINT:
        offset = None
    elif offset == "steps of the scale's float" and "d" not in SCALES[scale][0]:
        offset = "none"
    codes = ["u2", "u4", "u7"] if offset is None else list(CODES)
    if offset == "zero point in the level":
        codes = [code for code in codes if min(CODES[code][2]) > -113]

    def spans():
        fine = rng.choice([16, 32, 32, 64, 128, 256, "row"])
        return fine, rng.choice([BLOCK, BLOCK, "row"]) if fine != "row" else "row"

    scale_spans = spans()
    return Member(scale, offset, rng.choice(codes), scale_spans, rng.choice([scale_spans, spans()]))


def float_member(seed):
    """A member with at least one of the float forms. One in four has a rotation."""
    rng, usual = random.Random(seed), member(seed)
    scales = [*FLOAT_SCALES, "float" if usual.offset is None else usual.scale]
    scale, code = scales[seed % len(scales)], list(FLOAT_CODES)[seed % len(FLOAT_CODES)]
    is_shared = usual.offset in (None, "steps of the scale's float")
    offset = rng.choice(["none", "none", rng.choice(list(FLOAT_OFFSETS)), "float" if is_shared else usual.offset])
    rotation = rng.choice([32, 64, 128, 256]) if seed % 4 == 3 else 1
    return replace(usual, scale=scale, offset=offset, code=code, rotation=rotation)


def _pooled(reduce, array, per):
    per = COLUMNS if per == "row" else per
    return reduce(array.reshape(len(array), -1, per), axis=2).repeat(per, axis=1)


def _evaluate(text, names, per=None):
    def top(array):
        return _pooled(np.max, array, per)

    def bottom(array):
        return _pooled(np.min, array, per)

    functions = {name: getattr(np, name) for name in ("ceil", "floor", "log2", "maximum")}
    functions |= {"top": top, "bottom": bottom, "peak": lambda a: np.where(top(a) > -bottom(a), top(a), bottom(a))}
    with np.errstate(all="ignore"):
        names = {"shares": np.array(TABLES["shares"]), **names}
        return np.nan_to_num(eval(text, {**functions, "pow2": np.exp2, **names}), posinf=6e4, neginf=-6e4)


def _round(fields, names, raws):
    """Adds each field's values to `names`, and its bits to `raws`."""
    for name, kind, per, how in fields:
        wanted = _pooled(np.mean, _evaluate(how, names, per), per)
        if kind in ("f16", "f32"):
            stored = wanted.clip(-6e4, 6e4).astype(f"float{kind[1:]}")
            value, raw = stored.astype(np.float64), stored.view(f"uint{kind[1:]}")
        elif kind == "bf16":
            stored = wanted.astype(ml_dtypes.bfloat16)
            value, raw = stored.astype(np.float64), stored.view(np.uint16)
        elif kind in NARROW:
            raw = np.nanargmin(np.abs(wanted[..., None] - NARROW[kind]), axis=-1)
            value = NARROW[kind][raw]
        elif kind == "ue4m3":
            table = np.array([(bits & 7 | 8 * (bits > 7)) * 2.0 ** (max(bits >> 3, 1) - 10) for bits in range(127)])
            raw = np.abs(wanted[..., None] - table).argmin(axis=-1)
            value = table[raw]
        else:
            count = 1 << int(kind[1:])
            lowest = -count // 2 if kind[0] == "i" else 0
            value = wanted.round().clip(lowest, lowest + count - 1).astype(int)
            raw = value % count
        names[name], raws[name] = value, raw[:, :: COLUMNS if per == "row" else per]
