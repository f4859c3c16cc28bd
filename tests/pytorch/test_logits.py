from functools import cache

import pytest
import torch
from support import open_or_skip

import qgen
from qgen.runtime import operations
from qgen.runtime.device import Buffer
from qgen.runtime.weights import Weights
from qgen.torch import Packed
from qgen.torch.layers import OutputLayer
from qgen.torch.operators import backends, logits

FORMAT = qgen.load_format("Q8_0")


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def run_as(request, monkeypatch):
    """Makes layers run an architecture's kernels. Gives their torch device, and a list of each product's tokens."""
    matmul, mm, launched = operations.matmul, torch.mm, []

    def counted(x, weights, *, bias, **_):
        launched.append(x.numel() // x.shape[-1])
        if x.is_cuda:
            return matmul(x, weights, bias=bias)
        return torch.from_numpy(
            matmul(x.detach().numpy(), weights, bias=bias if bias is None else bias.detach().numpy())
        )

    def choose(arch):
        device = open_or_skip(request.param, arch)

        @cache
        def tiles(stored):
            if not stored.data.is_cuda:
                return Weights(FORMAT, stored.data.numpy(), device)
            return Weights.in_buffer(FORMAT, stored.shape, device, Buffer(stored.data.data_ptr(), len(stored.data)))

        monkeypatch.setattr(backends.Stored, "weights", tiles)
        return "cpu" if request.param == "emulator" else "cuda", launched

    monkeypatch.setattr(backends.Stored, "runs_kernels", True)
    monkeypatch.setattr(operations, "matmul", counted)
    if request.param == "emulator":  # torch has `out_dtype` only on a GPU
        monkeypatch.setattr(torch, "mm", lambda a, b, out_dtype: mm(a.to(out_dtype), b.to(out_dtype)))
    return choose


def with_outliers(tokens):
    """A layer, tokens with an outlier in every group, and their product, to which the outliers add little."""
    torch.manual_seed(0)
    values, x = torch.randn(40, 256), torch.randn(1, tokens, 256)
    values[:, 5::16] /= 100
    x[:, ::2, 5::32] = x[:, 1::2, 21::32] = 300
    layer = OutputLayer(Packed(FORMAT, FORMAT.quantize(values.numpy())), torch.randn(40)).requires_grad_(False)
    return layer, x, x @ layer.packed.dequantize().T + layer.bias


def error(result, exact):
    return float((result.cpu() - exact).norm() / exact.norm())


@pytest.mark.parametrize(
    ("arch", "tokens", "products"),
    [("sm_90a", 1, [2]), ("sm_90a", 9, [18]), ("sm_86", 20, [40]), ("sm_86", 129, [])],
)
def test_outliers_do_not_spoil_the_logits(arch, tokens, products, run_as, monkeypatch):
    monkeypatch.setattr(logits, "_SLAB_ROWS", 16)
    layer, x, exact = with_outliers(tokens)
    place, launched = run_as(arch)
    assert error(layer.to(place)(x.to(place)), exact) < 0.01
    assert launched == products
    plain = backends.multiply(x.to(place), None, backends.Stored(*layer.packed.operands()), layer.bias)
    assert error(plain, exact) > 0.1


def test_tokens_that_are_not_rounded_to_int8_are_multiplied_once(run_as):
    layer, x, exact = with_outliers(20)
    place, launched = run_as("sm_90a")
    assert error(layer.to(place)(x.to(place)), exact) < 0.01
    assert launched == [20]


def test_long_inputs_may_hold_any_values(run_as):
    layer, x, _ = with_outliers(129)
    x[0, :4] *= torch.tensor([1e6, 1e-30, 0, torch.nan])[:, None]
    exact = (x.double() @ layer.packed.dequantize().double().T)[0]
    place, _ = run_as("sm_86")
    y = OutputLayer(layer.packed).to(place)(x.to(place))[0].double()
    assert max(error(y[token], exact[token]) for token in (0, 1, 4)) < 0.01
    assert not y[2].any() and y[3].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tokens", [0, 3, 40])
def test_logits_are_float32_and_never_rounded_to_the_inputs_dtype(dtype, tokens, place):
    layer, x, _ = with_outliers(tokens)
    x = x.to(place, dtype)
    y = layer.to(place, dtype)(x)
    assert (y.dtype, y.shape) == (torch.float32, (1, tokens, 40))
    assert torch.equal(y, layer(x.float()))
    with torch.autocast(place, dtype):
        assert torch.equal(y, layer(x.float()))


def test_gradients_and_tracing(place):
    layer, x, _ = with_outliers(3)
    layer, x = layer.to(place).requires_grad_(), x.to(place, torch.bfloat16).requires_grad_()
    torch.library.opcheck(torch.ops.qgen.logits.default, (x, *layer.packed.operands(), layer.bias))
    torch.compile(layer, fullgraph=True, backend="aot_eager")(x).sum().backward()
    assert error(x.grad[0, 0].float(), layer.packed.dequantize().sum(dim=0).cpu()) < 0.01
    assert layer.bias.grad.tolist() == [3] * 40
