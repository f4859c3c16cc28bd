import csv
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from support import assert_same_bits, every_format, format_from, shared, unlike_formats
from threadpoolctl import ThreadpoolController

import qgen
from qgen.codegen.cases import gaussian_tokens
from qgen.codegen.quantizer import chunks
from qgen.codegen.quantizer.planning.plan import plans
from qgen.codegen.quantizer.planning.readings import span_size

SCALED = [fmt for fmt in every_format.args[1] if fmt.scale.names()]  # the others only round to the nearest level
with_a_scale = pytest.mark.parametrize("fmt", SCALED, ids=lambda fmt: fmt.name)


def gaussian(rows=4, columns=512):
    return 0.02 * gaussian_tokens(rows, columns)


def restored(fmt, values, importance=None):
    return fmt.dequantize(fmt.quantize(values, importance))


def error(fmt, values, importance=None, measure=None):
    factors = 1 if importance is None and measure is None else importance if measure is None else measure
    exact = values.astype(np.float64)
    return np.sqrt((factors * (restored(fmt, values, importance) - exact) ** 2).sum() / (factors * exact**2).sum())


def test_errors_against_upstreams_on_a_real_layer():
    sample = np.load(shared("formats/sample.npz"))
    with shared("formats/quality.tsv").open() as file:
        upstream = {row["format"]: row for row in csv.DictReader(file, delimiter="\t")}
    for column, importance in (("rmse_ones", None), ("wrmse_imatrix", sample["importance"])):
        errors = {name: error(qgen.load_format(name), sample["weights"], importance) for name in upstream}
        ratios = {name: errors[name] / float(row[column]) for name, row in upstream.items()}
        assert {name: ratio for name, ratio in ratios.items() if ratio > 1.02} == {}
        assert np.log(list(ratios.values())).mean() < 0


@with_a_scale
def test_gaussian_weights_come_near_the_bound_for_their_bits(fmt):
    book = fmt.codebook
    code_bits = np.log2(len(book.storable_codes)) / book.width + (
        fmt.signs.field.bits / fmt.signs.field.per if fmt.signs else 0
    )
    assert error(fmt, gaussian()) < 2 * 2**-code_bits


@with_a_scale
def test_importance_moves_the_error_to_other_columns(fmt):
    importance = np.random.default_rng(0).lognormal(0, 2, 512)
    assert error(fmt, gaussian(8), importance) < error(fmt, gaussian(8), measure=importance)


@every_format
def test_importance_that_is_zero_counts_as_none(fmt):
    values, importance = gaussian(), np.ones(512)
    expected = fmt.quantize(values)
    assert_same_bits(fmt.quantize(values, np.zeros(512)), expected)
    importance[256:] = 0
    assert error(fmt, values, importance, measure=1) == pytest.approx(error(fmt, values), rel=0.02)


@every_format
def test_zeros_constants_and_outliers(fmt):
    values = np.zeros((6, 512), np.float32)
    values[1], values[2], values[3, 5], values[4, 5], values[5, 256:] = 0.37, -1, 3.3, -3.3, gaussian(1, 256)
    result = restored(fmt, values)
    assert np.isfinite(result).all()
    assert not result[0].any()
    np.testing.assert_allclose(result[1:3].mean(axis=1), [0.37, -1], rtol=0.25)
    if not fmt.header.size:
        assert not result[5, :256].any()
    if fmt.codebook.width == 1 and 0 in fmt.codebook.levels[0]:
        assert not result[3:5][values[3:5] == 0].any()
        np.testing.assert_allclose(result[3:5, 5], [3.3, -3.3], rtol=0.1)


@pytest.mark.parametrize("name", ["TQ1_0", "TQ2_0", "Q2_0"])
def test_ternary_weights_are_kept_exactly(name):
    values = np.random.default_rng(0).integers(-1, 2, (4, 512)) * 0.125
    np.testing.assert_array_equal(restored(qgen.load_format(name), values), values)


@with_a_scale
def test_extreme_weights_are_refused_or_stored_finite(fmt):
    for size in (1e-44, 1e-30, 1e6, 1e12, 3e37):
        values = size * gaussian_tokens(2, 256)
        try:
            result = restored(fmt, values)
        except qgen.Error as refusal:
            assert size > 1 and "too large" in str(refusal)
        else:
            assert np.abs(result - values).max() <= (1.01 if size > 1 else 1e20) * np.abs(values).max()
            assert size < 1 or error(fmt, values) < 1.5 * error(fmt, gaussian(2, 256))


def test_refusals_name_their_cause():
    fmt, values = qgen.load_format("Q4_0"), gaussian(2, 64)
    for arguments, cause in [
        ((np.full((2, 64), 1e6),), r"a weight of 1e\+06 is too large for Q4_0"),
        ((np.where(values > 0.03, np.nan, values),), "NaN"),
        ((np.where(values > 0.03, np.inf, values),), "infinity"),
        ((values[:, :50],), "multiple of 32 columns, not 50"),
        ((values.astype(complex),), "real numbers"),
        ((values, np.ones(63)), "each of 64 columns"),
        ((values, -np.ones(64)), "not negative"),
        ((values, np.full(64, np.nan)), "finite"),
    ]:
        with pytest.raises(qgen.Error, match=cause):
            fmt.quantize(*arguments)


@unlike_formats
def test_the_same_input_gives_the_same_bytes_in_any_shape_and_chunk(fmt, monkeypatch):
    values = gaussian(6).astype(ml_dtypes.bfloat16)
    importance = np.random.default_rng(0).random((2, 1, 512))
    packed = fmt.quantize(values.reshape(2, 3, 512), importance)
    monkeypatch.setattr(chunks, "_chunk_weights", lambda *_: 1024)
    assert_same_bits(fmt.quantize(np.asfortranarray(values, float)[3:], importance[1, 0]), packed[1])
    assert_same_bits(fmt.quantize(values[0], importance[0, 0]), packed[0, 0])
    assert fmt.quantize(values[:0]).shape == (0, fmt.row_bytes(512))


OFFSETS = {
    "unsigned codes": "field c u4 per 1\nfield m f16 per 32\nlevel c\noffset m",
    "signed codes": "field c i4 per 1\nfield m f16 per 32\nlevel c\noffset m",
    "a zero point": "field c u4 per 1\nfield z u4 per 32\nlevel c\noffset -d * z",
}


@pytest.mark.parametrize("lines", OFFSETS.values(), ids=OFFSETS)
def test_offsets_follow_weights_that_are_off_centre(lines, tmp_path):
    fmt = format_from(f"format O\nblock 32\nfield d f16\nscale d\n{lines}", tmp_path)
    values = gaussian() + 0.02 * np.sign(gaussian_tokens(4, 16)).repeat(32, axis=1)
    assert np.std(restored(fmt, values) - values) < 0.09 * 0.02


@pytest.mark.parametrize("name", ["Q4_1", "Q4_K", "Q2_K"])
def test_a_few_values_among_zeros_leave_the_zeros_exact(name):
    values = np.zeros((4, 512), np.float32)
    values[:, 3::32] = np.abs(gaussian(4, 16)) + 0.02
    assert not restored(qgen.load_format(name), values)[values == 0].any()


@with_a_scale
def test_it_is_regular_and_so_skips_the_slow_candidates(fmt):
    assert [plan.is_regular for plan in plans(np, fmt, span_size(fmt, 512))] == [True]


def test_threads_that_overlap_leave_blas_as_it_was(monkeypatch):
    """The thread that entered first leaves first, while the other is still searching."""
    fmt, search, seen = qgen.load_format("Q4_0"), chunks.best_fields, []
    entered, may_leave = ([threading.Event(), threading.Event()] for _ in range(2))

    def fewest_threads():
        return min(library["num_threads"] for library in blas.info())

    def paused(spec, values, importance):
        entered[len(values) - 1].set()
        assert may_leave[len(values) - 1].wait(60)
        seen.append(fewest_threads())
        return search(spec, values, importance)

    monkeypatch.setattr(chunks, "best_fields", paused)
    blas = ThreadpoolController().select(user_api="blas")
    if not blas.info():
        pytest.skip("NumPy's BLAS has no threads to set")
    with ThreadPoolExecutor(1) as pool:  # a thread that has set a limit, and still lives, could keep others from it
        limit = pool.submit(blas.limit, limits=3).result()
    try:
        with ThreadPoolExecutor(2) as pool:
            calls = []
            for index in range(2):
                calls.append(pool.submit(fmt.quantize, gaussian(index + 1)))
                assert entered[index].wait(60)
            for index in range(2):
                may_leave[index].set()
                calls[index].result()
        assert (seen[0], fewest_threads()) == (1, 3)
    finally:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(limit.restore_original_limits).result()


def test_memory_does_not_grow_with_the_tensor():
    fmt, peaks = qgen.load_format("Q4_0"), []
    for rows in (512, 2560):
        values = np.broadcast_to(gaussian(1, 1024).astype(np.float16), (rows, 1024))
        tracemalloc.start()
        size = fmt.quantize(values).nbytes
        peaks.append(tracemalloc.get_traced_memory()[1] - size)
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0] < 100e6


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Q4_K", "IQ2_XXS", "IQ1_M", "IQ4_KSS", "TQ1_0"])
def test_cupy_arrays_are_quantized_as_well(name):
    cupy, fmt, values = pytest.importorskip("cupy"), qgen.load_format(name), gaussian(16)
    packed = fmt.quantize(cupy.asarray(values), np.ones(512))
    assert isinstance(packed, cupy.ndarray)
    assert np.std(fmt.dequantize(packed.get()) - values) == pytest.approx(
        np.std(restored(fmt, values) - values), rel=0.01
    )
