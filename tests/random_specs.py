"""A seeded generator of valid specs that nobody has written."""

import random

FLOAT_BITS = {"f16": 16, "f32": 32, "bf16": 16, "ue4m3": 8, "e4m3": 8, "e5m2": 8}


def random_spec(seed):
    """Every third has float levels, and every third has bit operators. Both kinds are often rotated."""
    return (_Writer, _FloatWriter, _BitWriter)[seed % 3](random.Random(seed)).text(f"R{seed}")


class _Writer:
    def __init__(self, rng):
        self.rng, self.tables, self.fields = rng, [], {}
        self.block = rng.choice([16, 32, 32, 48, 64, 96, 128, 160, 256, 256, 384, 512, 1024])
        self.groups = [n for n in range(16, self.block + 1, 16) if self.block % n == 0]

    def text(self, name):
        level, has_signs = self.level()
        lines = [f"scale {self.scale()}", f"level {level}"]
        if has_signs:
            lines.append(self.signs())
        if self.rng.random() < 0.35:
            lines.append(f"offset {self.offset()}")
        names = self.rng.sample(list(self.fields), len(self.fields))
        fields = [f"field {name} {self.fields[name][0]} per {self.fields[name][1]}" for name in names]
        layout = self.layout() if self.rng.random() < 0.4 else []
        return "\n".join([f"format {name}", f"block {self.block}", *self.tables, *fields, *lines, *layout, ""])

    def field(self, name, kind, per):
        self.fields[name] = kind, per
        return name

    def coarse(self):
        return self.rng.choice([self.block, self.block, "row", self.rng.choice(self.groups)])

    def fine(self):
        return self.rng.choice([*self.groups, self.groups[0], *(n for n in self.groups if n == 32)])

    def level(self):
        rng, has_signs = self.rng, self.rng.random() < 0.35
        kind, width = rng.choice(["even", "even", "table", "table", "grid", "grid", "computed", "trit", "two"]), 1
        low = rng.choice([0, 1, 1, -40]) if has_signs else rng.choice([-100, -100, -20, 0])
        if kind == "even":
            bits = rng.randint(1, 6 if has_signs else 8)
            signed = bits > 1 and not has_signs and rng.random() < 0.4
            code = self.field("code", f"{'i' if signed else 'u'}{bits}", 1)
            if bits == 8:
                return (code if signed else f"{code} - 128"), False
            shifts = ["", f" - {1 << bits - 1}"] if not signed and not has_signs else ["", " + 1"][: 1 + (bits < 7)]
            level = (
                code + rng.choice(shifts) if bits > 5 else f"{rng.choice([1, 1, 2, 3, -1])}*{code}{rng.choice(shifts)}"
            )
            if bits > 5:
                return level, has_signs
        elif kind == "trit":
            level = f"{self.field('code', 'trit', 1)} - {0 if has_signs else 1}"
        elif kind == "two":
            level = f"{self.field('code', 'u2', 1)} + 4*{self.field('high', 'i2', 1)}"
        elif kind == "table":
            bits = rng.randint(1, 6)
            self.tables.append(f"table t = {sorted(rng.sample(range(low, 101), 1 << bits))}")
            level = f"t[{self.field('code', f'u{bits}', 1)}]"
        else:
            width = rng.choice([2, 4, 8])
            bits = rng.randint(12, 14) if kind == "computed" else rng.randint(width, min(12, 4 * width))
            distinct = rng.choice([2, 3, 4, 8, 50]) if kind == "grid" else 90
            mixed = f"bytesum((n + 77) * {rng.randrange(1 << 31) | 1}**(j + 1) & 0xFFFFFFFF) % {distinct}"
            step = (100 - low) // distinct
            self.tables.append(f"table t[n < {1 << bits}, j < {width}] = {low} + {step} * ({mixed})")
            level = f"t[{self.field('code', f'u{bits}', width)}]"
        if rng.random() < 0.4:
            per = rng.choice([n for n in (2, 4, 8, 16, *self.groups) if n > width] + ["row"])
            level += (
                f" {rng.choice('+-')} {rng.randint(1, 4)}*{self.field('shift', rng.choice(['u1', 'u1', 'u2']), per)}"
            )
        return level, has_signs

    def signs(self):
        if self.rng.random() < 0.5:
            per = self.rng.choice([4, 8, 16])
            return f"signs parity {self.field('sign', f'u{per - 1}', per)}"
        per = self.rng.choice([1, 1, 2, 8, 16])
        return f"signs bits {self.field('sign', f'u{per}', per)}"

    def scale(self):
        rng, kind = self.rng, self.rng.choice(["float", "steps", "steps", "steps", "pow2", "fp8", "three", "sum"])
        if kind == "float":
            return self.field("d", rng.choice(["f16", "f32"]), rng.choice([self.fine(), "row"]))
        if kind == "pow2":
            return f"pow2({self.field('e', 'u5', self.fine())} - 24)"
        d = self.field("d", rng.choice(["f16", "f16", "f32"]), self.coarse())
        if kind == "fp8":
            return f"{d} * {self.field('s', 'ue4m3', self.fine())}"
        if kind == "sum":
            return f"{d} / (1 + {self.field('s', 'u2', self.fine())} + 0.5*{self.field('e', 'u1', self.fine())})"
        bits, form = rng.randint(2, 8), rng.choice(["s", "(2*s + 1)", "(s - {half})", "signed"])
        self.field("s", f"{'i' if form == 'signed' else 'u'}{bits}", self.fine())
        steps = "s" if form == "signed" else form.format(half=1 << bits - 1)
        third = f" * pow2({self.field('e', 'u2', self.coarse())})" if kind == "three" else rng.choice(["", " / 8"])
        return f"{d} * {steps}{third}"

    def offset(self):
        rng, kind = self.rng, self.rng.choice(["float", "steps", "zero point"])
        if kind == "zero point" and "d" in self.fields:
            return f"d * ({self.field('z', 'u4', self.fine())} - 8)"
        if kind == "steps":
            return (
                f"-{self.field('m', 'f16', self.coarse())} * {self.field('z', rng.choice(['u6', 'i4']), self.fine())}"
            )
        return self.field("m", rng.choice(["f16", "f32"]), rng.choice([self.fine(), "row"]))

    def layout(self):
        """Values run forwards or backwards, some split into two pieces."""
        lines, at = [], 0
        for name, (kind, per) in self.fields.items():
            if per == "row":
                continue
            count = self.block // per
            index = self.rng.choice(["i", f"({count - 1} - i)"])
            if kind == "trit":
                at, size = -(-at // 8), -(-count // 5)
                lines.append(f"{name}[i] at {at} + {index} % {size} trit {index} // {size}")
                at = 8 * (at + size)
                continue
            bits = FLOAT_BITS.get(kind) or int(kind[1:])
            cut, pieces = self.rng.randrange(bits), []
            for width in filter(None, (cut, bits - cut)):
                pieces.append(f"{width} bits at 0 bit {at} + {width}*{index}")
                at += width * count
            lines.append(f"{name}[i] {', '.join(pieces)}")
        return [f"layout {-(-at // 8)} bytes", *lines]


class _RotatingWriter(_Writer):
    def text(self, name):
        sizes = [size for size in (32, 64, 128, 256) if self.block % size == 0]
        rotation = f"rotate hadamard {self.rng.choice(sizes)}\n" if sizes and self.rng.random() < 0.5 else ""
        return super().text(name) + rotation

    def scale(self):
        rng, kind = self.rng, self.rng.choice(["usual", "usual", "bf16", "fp8", "table", "shifted"])
        if kind == "usual":
            return super().scale()
        d = self.field("d", rng.choice(["bf16", "f16", "f32"]), self.fine() if kind == "bf16" else self.coarse())
        if kind == "fp8":
            return f"{d} * {self.field('s', rng.choice(['e4m3', 'e5m2']), self.fine())}"
        if kind == "table":
            self.tables.append(f"table sizes = {sorted(round(rng.uniform(0.2, 1), 3) for _ in range(8))}")
            return f"{d} * sizes[{self.field('s', 'u3', self.fine())}]"
        if kind == "shifted":
            return f"{d} * (({self.field('s', 'u4', self.fine())} & 3 | 4) << (s >> 2))"
        return d


class _BitWriter(_RotatingWriter):
    def level(self):
        rng, kind = self.rng, self.rng.choice(["usual", "gray", "halves", "mixer", "wide mixer"])
        if kind == "usual":
            return super().level()
        if kind == "gray":
            return f"({self.field('code', f'u{rng.randint(2, 6)}', 1)} ^ code >> 1) - 2", False
        if kind == "halves":
            return f"{self.field('high', 'i2', 1)} << 2 | {self.field('code', 'u2', 1)}", False
        width, factor = rng.choice([4, 8]), rng.randrange(1 << (17 if kind == "mixer" else 62)) | 1
        mixed = f"((n + 5) * {factor} >> 3 * j + 2 ^ n << j + {rng.choice([1, 29, 40])} >> 4) & 63"
        self.tables.append(f"table t[n < 16384, j < {width}] = ({mixed}) - 32")
        return f"t[{self.field('code', 'u14', width)}]", False


class _FloatWriter(_RotatingWriter):
    def level(self):
        rng, kind = self.rng, self.rng.choice(["table", "table", "grid", "grid", "type", "type", "formula", "trit"])
        has_signs, width = kind in ("table", "grid") and rng.random() < 0.35, 1
        if kind == "type":  # 16 bits would leave no room for a scale
            level = self.field("code", rng.choice(["e4m3", "e5m2"]), 1)
        elif kind == "formula":
            code = self.field("code", f"i{rng.randint(2, 8)}", 1)
            level = rng.choice([f"{code} * abs({code}) / 7", f"{code} + 0.5", f"({code} | 1) * pow2({code} >> 5)"])
        elif kind == "trit":
            self.tables.append("table t = [-1.1, 0.03, 0.9]")
            level = f"t[{self.field('code', 'trit', 1)}]"
        elif kind == "table":
            bits, low = rng.randint(1, 7), 0 if has_signs else rng.choice([-3, -3, -3, 0, 20])
            self.tables.append(f"table t = {sorted(round(low + rng.uniform(0, 6), 4) for _ in range(1 << bits))}")
            level = f"t[{self.field('code', f'u{bits}', 1)}]"
        else:
            width = rng.choice([2, 4, 8])
            bits = rng.randint(width, min(13, 4 * width))
            mixed = f"bytesum((n + 77) * {rng.randrange(1 << 31) | 1}**(j + 1))"
            self.tables.append(f"table t[n < {1 << bits}, j < {width}] = ({mixed} - {0 if has_signs else 510}) / 147")
            level = f"t[{self.field('code', f'u{bits}', width)}]"
        if rng.random() < 0.3:
            per = rng.choice([n for n in (2, 4, 8, 16, *self.groups) if n > width] + ["row"])
            shift = self.field("shift", rng.choice(["u1", "u2"]), per)
            level = rng.choice([f"({level}) + 0.1 * {shift}", f"({level}) * (1 + {shift} / 4)"])
        return level, has_signs
