"""In eager mode the layers leave out the dispatcher. They must act as the operators do."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import qgen
from qgen.torch import Embedding, Experts, Linear, Packed
from qgen.torch.layers import GatedMlp, OutputLayer
from qgen.torch.operators import backends

FORMAT = qgen.load_format("IQ4_KS")  # its rows have a header


@cache
def _rows(*shape):
    return FORMAT.quantize(torch.randn(*shape, 256, generator=torch.Generator().manual_seed(0)).numpy() / 16)


def linear(rows=40, kind=Linear):
    return kind(Packed(FORMAT, _rows(rows)), torch.linspace(-1, 1, rows))


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = Experts(*(Packed(FORMAT, _rows(2, 256)) for _ in range(3)))

    def forward(self, x):
        mix, ids = x[:, :2].softmax(dim=-1).topk(2)
        return self.experts(x, ids, mix)


LAYERS = {
    "linear": linear,
    "output": lambda: linear(kind=OutputLayer),
    "gated": lambda: GatedMlp(linear(256), linear(256), linear(), "silu"),
    "experts": Routed,
}


def tokens(count, place="cpu", **options):
    return torch.randn(count, 256, generator=torch.Generator().manual_seed(count)).to(place, **options)


def assert_near(result, exact, bar=0.02):
    assert result.shape == exact.shape
    assert (result.float() - exact).norm() < bar * exact.norm()


class Noting:
    names = frozenset()

    def note(self, function, types, args=(), kwargs=None):
        self.names |= {str(function)}
        return function(*args, **kwargs or {})


class Dispatched(Noting, TorchDispatchMode):
    __torch_dispatch__ = Noting.note


class Called(Noting, TorchFunctionMode):
    __torch_function__ = Noting.note


def operators_in(work):
    """The profiler sees operators without changing what is called."""
    with torch.autograd.profiler.profile() as profile:
        work()
    return {event.name for event in profile.function_events if event.name.startswith("qgen::")}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("autocasts", [False, True])
def test_results_and_gradients_are_the_operators(name, trains, autocasts, place):
    layer, x, found = LAYERS[name]().to(place).requires_grad_(trains), tokens(9, place).requires_grad_(trains), []

    def work(mode):
        with mode:
            with torch.autocast(place, torch.bfloat16, enabled=autocasts):
                y = layer(x)
            found.append([y, *(torch.autograd.grad(y, [x, *layer.parameters()], y.detach()) if trains else ())])

    assert not operators_in(lambda: work(nullcontext()))
    assert operators_in(lambda: work(Dispatched()))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_an_embedding_is_the_operators(place):
    layer, ids = Embedding(Packed(FORMAT, _rows(40), place, torch.float16)), torch.tensor([[39, 0]], device=place)
    with torch.inference_mode():
        assert not operators_in(lambda: layer(ids))
    with Dispatched() as mode:
        expected = layer(ids)
    assert "qgen.embedding.default" in mode.names
    assert torch.equal(layer(ids), expected)


@pytest.mark.parametrize("mode", [Dispatched, Called])
def test_a_mode_sees_the_operator(mode):
    layer = linear()
    with mode() as watching:
        layer(tokens(2))
    assert "qgen.matmul.default" in watching.names


@pytest.mark.parametrize(
    "trace",
    [
        lambda layer, x: make_fx(layer)(x),
        lambda layer, x: torch.export.export(layer, (x,)).module(),
        lambda layer, x: torch.export.export(layer, (x,), strict=True).module(),
    ],
    ids=["make_fx", "export", "strict export"],
)
def test_a_trace_holds_the_product(trace, place):
    layer, x = linear().to(place), tokens(3, place)
    traced = trace(layer, torch.zeros_like(x))
    assert "qgen.matmul" in traced.code
    assert torch.equal(traced(x), layer(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_the_old_tracer_sees_the_operator():
    assert "qgen::matmul" in str(torch.jit.trace(linear(), tokens(2)).graph)


def test_a_call_that_the_compiler_skips_goes_to_the_operator():
    """Or else the compiler would go on to trace the code that launches kernels."""
    layer, x = linear(), tokens(2)
    with torch.compiler.set_stance("eager_on_recompile"):
        assert operators_in(lambda: torch.compile(lambda x: layer(x), backend="eager")(x)) == {"qgen::matmul"}


def test_tensors_that_are_not_ordinary(place):
    layer, x = linear().to(place).requires_grad_(False), tokens(3, place)
    assert torch.equal(layer(torch._neg_view(x)), layer(-x))
    assert torch.equal(torch.vmap(layer)(x), torch.stack([layer(token) for token in x]))
    y = layer(x.requires_grad_())
    (batched,) = torch.autograd.grad(
        y, x, torch.eye(40, device=place)[:2, None].expand(2, 3, 40), is_grads_batched=True
    )
    assert_near(batched[:, 0], layer.packed.dequantize()[:2])
    assert layer.to("meta")(x.to("meta")).shape == (3, 40)


def test_a_parametrized_bias_is_used():
    layer, x = linear(), torch.zeros(256)
    expected = layer.bias.relu()
    parametrize.register_parametrization(layer, "bias", nn.ReLU())
    assert torch.equal(layer(x), expected)


@pytest.mark.parametrize("slab_rows", [5, 16, 40, 48])
def test_the_gradient_of_any_number_of_slabs(slab_rows, place, monkeypatch):
    monkeypatch.setitem(backends._SLAB_WEIGHTS, place, slab_rows * 256)
    layer, x = linear().to(place), tokens(40, place, dtype=torch.bfloat16).requires_grad_()
    layer(x).backward(torch.eye(40).to(x))
    assert torch.equal(x.grad, layer.packed.dequantize().bfloat16())


def test_many_slabs_are_added_up_in_float32(place, monkeypatch):
    """In bfloat16, 256 + 1 is 256."""
    monkeypatch.setitem(backends._SLAB_WEIGHTS, place, 16 * 32)
    fmt, x = qgen.load_format("Q8_0"), torch.zeros(32, device=place, dtype=torch.bfloat16, requires_grad=True)
    layer, gradient = Linear(Packed(fmt, fmt.quantize(torch.ones(96, 32).numpy()), place)), torch.zeros(96).to(x)
    gradient[::16] = torch.tensor([256, 0, 1, 1, 1, 1])
    layer(x).backward(gradient)
    assert x.grad.tolist() == [260] * 32


@pytest.mark.gpu
@pytest.mark.parametrize("count", [0, 1, 8, 32, 512])
def test_any_layout_of_the_input(count):
    layer, wide = linear().to("cuda", torch.float16), torch.randn(1024, 1024, device="cuda", dtype=torch.float16)
    weights = backends.Stored(*layer.packed.operands()).weights()
    with torch.no_grad():
        for x in (wide[:count, :256], wide[:count, 1:257], wide[:256, :count].T, wide[None, :count, :256].float()):
            assert torch.equal(layer(x), qgen.matmul(x.contiguous(), weights, bias=layer.bias))


@pytest.mark.gpu
def test_a_repeated_call_takes_new_inputs_biases_and_weights():
    layers = [Linear(Packed(FORMAT, _rows(2, 40)[index], "cuda"), torch.zeros(40)) for index in range(2)]
    for turn in range(6):
        layer, x = layers[turn % 2], (tokens(32, "cuda") + turn).requires_grad_()
        layer.bias, dense = nn.Parameter(torch.full((40,), 9.0 * turn, device="cuda")), layer.packed.dequantize()
        assert_near(y := layer(x), x @ dense.T + layer.bias)
        assert_near(torch.autograd.grad(y, x, y)[0], y @ dense)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (torch.ones(2, 256), "is on cpu, but the weights are on cuda"),
        (torch.ones(2, 255), "the weights have 256 columns"),
        (torch.ones(2, 256, dtype=torch.float64), "x must be float32, float16 or bfloat16"),
    ],
)
def test_refusals(x, cause):
    (layer := linear().cuda())(tokens(2, "cuda"))
    with pytest.raises(qgen.Error, match=cause):
        layer(x if "cpu" in cause else x.cuda())


@pytest.mark.gpu
def test_threads_share_a_layer_on_one_stream_or_several():
    layer = linear(256).cuda()

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()) if seed % 2 else nullcontext():
            x, found = (tokens(32, "cuda") + seed).requires_grad_(), []
            for _ in range(50):
                found.append(torch.cat([y := layer(x), *torch.autograd.grad(y, x, y)]).detach())
            return torch.stack(found).cpu()

    with ThreadPoolExecutor(4) as pool:
        for seed, found in enumerate(list(pool.map(work, range(4)))):
            assert torch.equal(found, work(seed))


@pytest.mark.gpu
def test_a_new_thread_keeps_a_context_for_the_product_after_decoding():
    weights = backends.Stored(*linear().cuda().packed.operands())
    device = weights.weights().device

    def decode():
        next(weights.slabs(0, torch.float32))
        return device.is_current()

    decode()  # torch then has memory at hand, and makes no context current to get it
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(decode).result()


@pytest.mark.gpu
def test_a_graph_of_both_passes_keeps_its_scratch_memory():
    layer = linear(256).cuda().requires_grad_(False)

    def both_passes(x):
        y = layer(x := x.detach().requires_grad_())
        return torch.cat([y, *torch.autograd.grad(y, x, y)]).detach()

    both_passes(x := tokens(32, "cuda"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = both_passes(x)
    for _ in range(3):
        expected = both_passes(x.add_(1))
        torch.cuda.empty_cache()
        graph.replay()
        assert_near(found, expected, 1e-4)
