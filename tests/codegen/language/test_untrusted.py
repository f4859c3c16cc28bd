"""Specs and GGUF headers come from strangers. Every outcome must be a result or a qgen.Error, and come cheaply."""

import json
import random
import re
import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from models import write_model
from random_specs import random_spec
from support import MY3, format_from

import qgen
from qgen.codegen.format import format_from_source
from qgen.codegen.language import reader
from qgen.codegen.language.spec import Source
from qgen.codegen.targets.cuda.source import decoder_source
from qgen.gguf.writer import Entry, encoded, write_gguf


def with_level(level, *lines):
    return "\n".join(["format F", "block 32", "field d f16", "field c u4 per 1", "scale d", *lines, f"level {level}"])


GREEDY_SPECS = {
    "a tower of powers": (with_level("c + 9**9**9"), "outside int8"),
    "a huge table": (with_level("t[c]", "table t[n < 1099511627776, j < 8] = n"), "expected"),
    "a large table": (with_level("t[c]", "table t[n < 4000000000, j < 8] = n"), "at most 2097152 values"),
    "many large tables": (
        with_level("c", *(f"table t{n}[n < 262144, j < 8] = n" for n in range(9))),
        "at most 2097152",
    ),
    "many tables": (with_level("c", *(f"table t{n} = [1]" for n in range(99))), "at most 16 tables"),
    "many fields": (with_level("c", *(f"field f{n} u1" for n in range(99))), "at most 32 fields"),
    "deep nesting": (with_level("-(" * 30000 + "c" + ")" * 30000), "operations deep"),
    "a long sum": (with_level("c" + " + c" * 30000), "operations deep"),
    "a long text": (with_level("c", "#" * 200000), "at most 131072 characters"),
    "formulas that double": (
        with_level(
            "t9[c]",
            "table t0[n < 16, j < 1] = n",
            *(f"table t{n + 1}[n < 16, j < 1] = t{n}[n] & t{n}[n]" for n in range(9)),
        ),
        "more than 256 operations",
    ),
    "wide levels": (with_level("c + a + b", "field a u16 per 8", "field b u16 per 8"), "have 36 bits"),
    "wide weights": (with_level("c - 8 + 0*a", "field a u16 per 1"), "bits on the GPU"),
    "a large table of floats": (with_level("t[c]", "table t[n < 4000000000, j < 8] = n / 3"), "at most 2097152 values"),
    "a long file of floats": (with_level("t[c]", 'table t = "long.txt"'), "2097152 in all"),
    "a file of many digits": (with_level("t[c]", 'table t = "digits.txt"'), "at most 16777216 characters"),
    "a long list of floats": (with_level("t[c]", f"table t = [{'0.5, ' * 30000}1]"), "at most 131072 characters"),
    "a float beyond float32": (with_level("t[c]", 'table t = "huge.txt"'), "entry 0 is inf"),
    "float formulas that double": (
        with_level(
            "t9[c]",
            "table t0[n < 16, j < 1] = n / 3",
            *(f"table t{n + 1}[n < 16, j < 1] = t{n}[n] * t{n}[n >> 1]" for n in range(9)),
        ),
        "more than 256 operations",
    ),
    "float32 levels": (with_level("c * a", "field a f32 per 32"), "have 36 bits"),
    "wide float weights": (with_level("c * a", "field a bf16 per 1"), "bits on the GPU"),
    "a wide index of floats": (
        with_level("c", "table t = [0.5]", "field a u16", "field b u16", "offset t[a ^ b]"),
        "have 32 bits",
    ),
    "a huge shift": (with_level("c << 4000000000"), "0 to 63 bits"),
    "a tower of shifts": (with_level("1 << (1 << (1 << c))"), "0 to 63 bits"),
    "a shifted place": (with_level("c", "layout 18 bytes", "d at 1 << 62 << 1"), "outside the block"),
    "a huge rotation": (with_level("c", "rotate hadamard 4294967296"), "32, 64, 128 or 256"),
    "an empty rotation": (with_level("c", "rotate hadamard 0"), "32, 64, 128 or 256"),
    "a huge block": (with_level("c").replace("32", "4000000000"), "up to 1024"),
    "a huge layout": (with_level("c", "layout 4000000000 bytes"), "1 to 16384 bytes"),
    "a long name": (with_level("c").replace("F", "F" * 99), "at most 64 characters"),
    "Python": (with_level("__import__(c)"), "unknown function"),
    "source text": (with_level("c").replace("format F", 'format F"; int x;'), "expected"),
}
WIDE_INDEX = "field a u16", "field b u4"
COSTLY_SPECS = {  # just within the limits, with the most characters that their decoders may have
    "a formula of floats": (
        with_level(
            "t[c << 14 | a]",
            "field a u14 per 8",
            "table t[n < 262144, j < 1] = " + " + ".join(["(n >> j ^ n << 40) / 7"] * 12),
            "rotate hadamard 32",
        ),
        1 << 16,
    ),
    "a million float levels": (
        with_level(" + ".join(["(c ^ a >> 1) * v"] * 15), "field a u8", "field v e4m3"),
        1 << 16,
    ),
    "a million float offsets": (
        with_level("c", *WIDE_INDEX, 'table t = "million.txt"', "offset " + " + ".join(["t[a << 4 | b]"] * 9)),
        1 << 24,
    ),
}
TABLE_FILES = {"long.txt": (".5 " * 8 + "\n", 1 << 19), "digits.txt": ("1", 1 << 25), "huge.txt": ("1e999", 1)}
TABLE_FILES["million.txt"] = "-.3\n", 1 << 20
GREEDY_HEADERS = {
    "tensors": (struct.pack("<QQ", 1 << 24, 0), "at most 131072 tensors"),
    "keys": (struct.pack("<QQ", 0, 1 << 24), "65536 keys"),
    "string": (struct.pack("<QQQ", 0, 1, 1 << 30), "268435456 bytes"),
    "array": (struct.pack("<QQ Q1s IIQ", 0, 1, 1, b"k", 9, 8, 1 << 27), "4194304 items"),
    "nesting": (struct.pack("<QQ Q1s I", 0, 1, 1, b"k", 9) + struct.pack("<IQ", 9, 1) * 9999, "nested too deeply"),
}
CAPPED = """
import json, resource, sys, qgen
from qgen.codegen.targets.cuda.source import decoder_source
from qgen.codegen.targets.vulkan.source import decoder_files
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
def outcome(path):
    try:
        fmt = (qgen.read_gguf if path.endswith("gguf") else qgen.load_format)(path)
        return max(len(decoder_source(fmt)), len(decoder_files(fmt).source))
    except qgen.Error as error:
        return str(error)
print(json.dumps([outcome(path) for path in sys.argv[1:]]))
"""


def test_greedy_files_are_refused_and_costly_ones_served_under_caps_on_memory_and_time(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    causes = {}
    for name, (text, causes[tmp_path / f"{name}.quant"]) in (GREEDY_SPECS | COSTLY_SPECS).items():
        (tmp_path / f"{name}.quant").write_text(text)
    for name, (text, count) in TABLE_FILES.items():
        (tmp_path / name).write_text(text * count)
    for name, (start, causes[tmp_path / f"{name}.gguf"]) in GREEDY_HEADERS.items():
        with (tmp_path / f"{name}.gguf").open("wb") as file:
            file.write(b"GGUF\3\0\0\0" + start)
            file.truncate(1 << 31)  # sparse, and large enough for what it claims
    done = subprocess.run([sys.executable, "-c", CAPPED, *causes], capture_output=True, text=True, check=True)
    for (path, cause), outcome in zip(causes.items(), json.loads(done.stdout), strict=True):
        assert type(outcome) is type(cause), (path.name, outcome)
        assert cause in outcome if isinstance(cause, str) else outcome < cause, path.name


def test_an_embedded_spec_cannot_read_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.txt").write_text("1\n" * 16)
    for name in ("t.txt", tmp_path / "t.txt"):
        metadata = {"qgen.version": 1, "qgen.format.1000.spec": with_level("t[c]", f'table t = "{name}"')}
        write_gguf(tmp_path / "m.gguf", {key: encoded(key, value) for key, value in metadata.items()}, [], [])
        with pytest.raises(qgen.Error, match=r"\(format 1000\):6:11: .* not stored beside the spec"):
            qgen.read_gguf("m.gguf")


def test_a_file_is_parsed_once_however_many_tables_name_it(monkeypatch):
    parse, texts = reader.parse_entries, []
    monkeypatch.setattr(reader, "parse_entries", lambda text: texts.append(text) or parse(text))
    text = with_level("t15[c >> 3]", *(f'table t{n} = "t"' for n in range(16)))
    assert qgen.parse_format(text, {"t": [0.5, 2]}).codebook.levels.max() == 2
    assert texts == ["0.5\n2.0\n"]


def test_a_table_must_be_a_file(tmp_path):
    with pytest.raises(qgen.Error, match="Not a file"):
        format_from(with_level("t[c]", 'table t = "."'), tmp_path)


def test_mutated_specs():
    rng, outcomes = random.Random(0), {True: 0, False: 0}
    seeds = [MY3, *map(random_spec, range(30)), *(qgen.load_format(n).source.text for n in ("Q4_K", "TQ1_0", "Q3_K"))]
    seeds = [re.findall(r"\w+|\W", re.sub(r"#.*", "", seed)) for seed in seeds]
    extras = ["0", "-1", "4294967296", "1e39", "0.5", "row", "trit", "gray", "\0", "é", "**", "//", "9" * 30, "pow2"]
    extras += ["<<", ">>", "^", "|", "64", "1e-45", "3e38", "e4m3", "bf16", "rotate"]
    for _ in range(1500):
        words = list(rng.choice(seeds))
        for _ in range(rng.randint(1, 2)):
            at = rng.choice([n for n, word in enumerate(words) if word.strip()])
            alike = [word for word in words if word.isdigit() == words[at].isdigit()]
            words[at] = rng.choice([rng.choice(alike), rng.choice(alike), rng.choice(extras), ""])
        try:
            fmt = format_from_source(Source("".join(words), ()), "mutant")
        except qgen.Error as error:
            assert re.match(r"mutant:\d+:\d+: ", str(error))
            assert re.search("; |expected|so write|so choose", str(error)), "it does not say what would work"
            outcomes[False] += 1
        else:
            assert "struct Decoder" in decoder_source(fmt)
            outcomes[True] += 1
    assert min(outcomes.values()) > 50


def test_mutated_gguf_files(tmp_path):
    def describe(writer):
        writer.add_custom_alignment(32)
        writer.add_array("words", ["a", "b"])
        writer.add_uint32("qgen.version", 1)
        writer.add_string("qgen.format.1000.spec", with_level("c"))

    tensors = {"a": np.ones((2, 3), np.float32), "b": (np.zeros((2, 18), np.uint8), 2)}
    data, rng, opened = write_model(tmp_path / "m.gguf", tensors, describe=describe).read_bytes(), random.Random(0), 0
    for _ in range(1500):
        mutant = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            mutant[rng.randrange(4, len(data) - 96)] = rng.choice([0, 1, 2, 8, 9, 128, 255, rng.randrange(256)])
        (tmp_path / "mutant.gguf").unlink(missing_ok=True)
        (tmp_path / "mutant.gguf").write_bytes(mutant)
        try:
            for tensor in qgen.read_gguf(tmp_path / "mutant.gguf").values():
                assert tensor.dequantize().shape == tensor.shape
            opened += 1
        except qgen.Error:
            pass
    assert 50 < opened < 1450


def test_work_and_memory_grow_in_proportion_to_the_tensors(tmp_path):
    costs = []
    for count in (1000, 10000):
        entries = [Entry(f"blk.{n}.weight", (1, 32), 2, 18) for n in range(count)]
        write_gguf(tmp_path / f"{count}.gguf", {}, entries, (np.zeros(18, np.uint8) for _ in entries))
        qgen.read_gguf(tmp_path / f"{count}.gguf")
        calls = [0]
        tracemalloc.start()
        sys.setprofile(lambda *_, calls=calls: calls.__setitem__(0, calls[0] + 1))
        assert len(qgen.read_gguf(tmp_path / f"{count}.gguf")) == count
        sys.setprofile(None)
        costs.append(np.array([calls[0], tracemalloc.get_traced_memory()[1]]))
        tracemalloc.stop()
    more_calls, more_memory = costs[1] / costs[0]
    assert more_calls < 11
    assert more_memory < 20  # Python's tables grow by doubling, and its free lists hide some of a small run's objects
