"""A rank's parts of a matrix, and the products on them. These need no vLLM."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from models import tiny_model
from support import MY3, assert_close, format_from

import qgen
from qgen.codegen.cases import ordinary_weights
from qgen.models.tensors import Stored
from qgen.torch import Packed
from qgen.vllm.cutting import Part, cut_columns
from qgen.vllm.products import Dense, Gated, Shuffled, SideBySide


@pytest.mark.parametrize("name", [*qgen.format_names(), "MY3"])
def test_the_parts_results_add_up_to_the_whole(name, tmp_path):
    fmt = format_from(MY3, tmp_path) if name == "MY3" else qgen.load_format(name)
    rng, columns = np.random.default_rng(0), 4 * fmt.block
    packed, x = ordinary_weights(fmt, 6, columns, 0).reshape(2, 3, -1), rng.standard_normal(columns)
    for ranks in (1, 2, 4):
        runs = [range(first, first + columns // ranks) for first in range(0, columns, columns // ranks)]
        parts = [fmt.dequantize(cut_columns(fmt, packed, run, "w")) @ x[run] for run in runs]
        assert_close(sum(parts), fmt.dequantize(packed) @ x, 1e-9)


def test_a_cut_within_a_block_is_refused_with_the_sizes_that_work():
    fmt = qgen.load_format("Q4_K")
    with pytest.raises(qgen.Error, match=r"down has 1536 columns in Q4_K, .* parts of 384; .* are 1, 2, 3, 6$"):
        cut_columns(fmt, np.zeros((1, fmt.row_bytes(1536)), np.uint8), range(384), "down")


@pytest.mark.parametrize("ranks", [1, 2])
def test_shuffled_columns_are_cut_as_the_model_has_them(ranks):
    """The file has the model's runs of 64 columns in the order 0, 2, 1, 3."""
    fmt, x = qgen.load_format("Q8_0"), torch.randn(3, 256)
    packed, places = ordinary_weights(fmt, 6, 256, 0), np.arange(256).reshape(2, 2, 64).swapaxes(0, 1).ravel()
    stored = Stored(SimpleNamespace(name="w", format=fmt, shape=(6, 256), packed=packed), slice(0, 6), (6, 256), places)
    parts = [Part(stored, range(6), range(first, first + 256 // ranks)) for first in range(0, 256, 256 // ranks)]
    layers = [Shuffled([Packed(fmt, part.packed())], torch.from_numpy(part.packed_inputs())) for part in parts]
    results = [layer(own, None) for layer, own in zip(layers, x.chunk(ranks, dim=-1), strict=True)]
    assert_close(sum(results).numpy(), x.numpy() @ fmt.dequantize(packed)[:, places].T, 1e-5)


def test_shuffled_columns_allow_fewer_sizes():
    fmt, places = qgen.load_format("Q4_K"), np.arange(1024).reshape(2, 4, 128).swapaxes(0, 1).ravel()
    with pytest.raises(qgen.Error, match=r"parts of 256; .* are 1, 2$"):
        cut_columns(fmt, np.zeros((1, fmt.row_bytes(1024)), np.uint8), range(256), "out", places)


@pytest.mark.parametrize("order", [slice(2, 7), np.array([4, 2, 6, 3, 5])])
def test_rows_past_the_end_repeat_the_last(order, tmp_path):
    tiny_model(tmp_path / "m.gguf", "llama")
    tensor = qgen.read_gguf(tmp_path / "m.gguf")["output.weight"]
    stored, whole = Stored(tensor, order, (5, 256)), tensor.dequantize()[order]
    assert (Part(stored, range(1, 3), range(8, 24)).values() == whole[1:3, 8:24]).all()
    assert (Part(stored, range(3, 7), range(256)).values() == whole[[3, 4, 4, 4]]).all()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_products_of_mixed_formats(is_compiled, place):
    torch.manual_seed(0)
    formats, x, bias = map(qgen.load_format, ("Q4_K", "Q6_K")), torch.randn(3, 256), torch.randn(64, device=place)
    first, second = (Packed(fmt, fmt.quantize(torch.randn(32, 256).numpy()), place) for fmt in formats)
    both = (x := x.to(place)) @ torch.cat([first.dequantize(), second.dequantize()]).T + bias
    for module, exact in (
        (SideBySide([first, second]), both),
        (SideBySide([first, Dense(second.dequantize())]), both),
        (Gated(first, second, "silu"), torch.nn.functional.silu(both[:, :32]) * both[:, 32:]),
    ):
        product = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True) if is_compiled else module
        assert_close(product(x, bias).cpu().numpy(), exact.cpu().numpy(), 1e-5 if place == "cpu" else 2e-2)
