import numpy as np
import pytest

import qgen
from qgen.cli import bench
from qgen.cli.drawn import Rates
from qgen.runtime.devices import open_device
from qgen.runtime.verify import bench as timing
from qgen.runtime.verify import draws
from qgen.runtime.verify.draws import Shape, draw, real_shapes

FORMATS = [qgen.load_format(name) for name in ("Q4_0", "Q4_K")]


def test_a_seed_repeats_its_draw_and_another_does_not():
    assert draw(10, 1, FORMATS) == draw(10, 1, FORMATS) != draw(10, 2, FORMATS)


def test_every_shape_can_be_drawn_with_a_format_that_fits():
    drawn = draw(len(real_shapes()), 0, FORMATS)
    assert {one.shape for one in drawn} == set(real_shapes())
    assert all(one.shape.columns % one.format.block == 0 for one in drawn)
    assert {one.shape.experts for one in drawn} >= {0, 8, 512}
    counts = np.concatenate([one.tokens for one in drawn])
    assert counts.min() == 1
    assert 3900 < counts.max() <= 4100
    with pytest.raises(qgen.Error, match="cannot draw"):
        draw(len(real_shapes()), 0, FORMATS[1:])


def test_the_worst_case_comes_first_and_a_cliff_is_named(run, monkeypatch):
    """The results are computed and checked, but the times are given."""
    device, times = open_device("emulator"), iter([4, 12, 6])  # those of 1, 2 and 3 tokens

    def microseconds(record, check, rounds):
        record(0)
        check()
        return 32 * next(times)

    monkeypatch.setattr(device, "is_emulated", False)
    monkeypatch.setattr(device, "microseconds", microseconds)
    monkeypatch.setattr(timing, "_ROTATING_BYTES", 0)
    monkeypatch.setattr(draws, "real_shapes", lambda: [Shape("Tiny, keys", 16, 32)])
    monkeypatch.setattr(bench.Rates, "of", lambda _: Rates(bytes=288, operations=1024))
    printed = run("bench", "Q4_0", "--draw", 1, "--seed", 7, "--tokens", "1-3", "--device", "emulator")
    rows = "2 12.0 4.0 3.00", "1 4.0 3.0 1.33", "3 6.0 5.0 1.20"
    assert " ".join(f"Q4_0 16 x 32 Tiny, keys {row}" for row in rows) in printed
    assert "Q4_0 16 x 32 2 12.0 3 6.0 1.69 times the limit in the geometric mean, and 3.00 at worst" in printed
    assert "The seed was 7." in printed
    assert "bfloat16 in and out" in printed


def test_what_a_draw_does_not_take(run):
    assert "--seed needs --draw" in run("bench", "--seed", 1, status=1)
    assert "its own shapes" in run("bench", "--draw", 1, "--shape", "16x32", status=1)
    assert "needs a CUDA GPU" in run("bench", "--draw", 1, "--device", "emulator", status=1)


@pytest.mark.gpu
def test_the_rates_are_those_of_a_gpu():
    rates = Rates.of(open_device("cuda"))
    assert 10 < rates.operations / rates.bytes < 2000
