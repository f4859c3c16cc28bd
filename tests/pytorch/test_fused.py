"""The operators that do several steps in one call, against those steps on dense weights in float64."""

import pytest
import torch
from support import open_or_skip
from torch.nn import functional

import qgen
from qgen.runtime import operations
from qgen.torch import Experts, Packed
from qgen.torch.operators import backends
from qgen.torch.operators.keys import FORMATS
from qgen.torch.operators.products import Product

OPS = torch.ops.qgen
WEIGHTINGS = ["softmax_of_chosen", "softmax", "sigmoid"]
each_case = pytest.mark.parametrize("name", ["several", "gate", "mix"])


def packed(name, *shape, place="cpu"):
    fmt = qgen.load_format(name)
    return Packed(fmt, fmt.quantize((torch.randn(*shape, 256) / 16).numpy()), place)


def case(name, place="cpu", dtype=torch.float32, trains=False):
    """The arguments of `fused` by name, and the exact result."""
    torch.manual_seed(0)

    def floats(*shape, dtype=torch.float32):
        return torch.randn(shape).to(place, dtype).requires_grad_(trains)

    stack, rows = (3,) if name == "mix" else (), 32 if name == "several" else 24
    matrices = [packed("Q8_0", *stack, 24, place=place), *[packed("Q4_0", 8, place=place)] * (name == "several")]
    given = dict(zip(("data", "formats", "shapes"), map(list, zip(*(m.operands() for m in matrices)))))  # noqa: B905
    given |= {"x": floats(5, *[1] * len(stack), 256, dtype=dtype), "norm": floats(256), "eps": 0.5}
    given |= {"bias": floats(*stack, rows), "residual": floats(5, rows)}
    x = given["x"].double().reshape(5, 256)
    x = x * (x.square().mean(-1, keepdim=True) + 0.5).rsqrt() * given["norm"]
    y = torch.cat([torch.einsum("tc,...rc->t...r", x, m.dequantize().double()) for m in matrices], -1) + given["bias"]
    if name == "gate":
        gate = packed("Q4_0", 24, place=place)
        given |= {"gate": gate.operands()[0], "gate_format": gate.operands()[1], "gate_bias": floats(24)}
        given["activation"] = "gelu"
        y = y * functional.gelu(x @ gate.dequantize().double().T + given["gate_bias"])
    if name == "mix":
        ids = torch.tensor([[0, 2], [1, 1], [2, -1], [0, 1], [2, 0]], device=place, dtype=torch.int32)
        given |= {"ids": ids, "mix": floats(5, 2)}
        y = (y[torch.arange(5, device=place)[:, None], ids] * (given["mix"] * (ids >= 0))[..., None]).sum(1)
    return given, y + given["residual"]


def assert_near(result, exact, bar=0.025):
    assert result.shape == exact.shape
    assert (result.double() - exact).norm() < bar * exact.norm()


def assert_same_gradients(result, exact, inputs):
    leaves, gradient = [v for v in inputs if torch.is_tensor(v) and v.requires_grad], torch.randn_like(result)
    found, wanted = (torch.autograd.grad(y, leaves, gradient.to(y)) for y in (result, exact))
    for one, other in zip(found, wanted, strict=True):
        assert_near(one, other.double(), 0.04)


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_and_gradients(name, dtype, place):
    given, exact = case(name, place, dtype, trains=True)
    for records in (False, True):
        with torch.set_grad_enabled(records):
            y = OPS.fused(**given)
        assert y.dtype == dtype
        assert_near(y, exact)
    assert_same_gradients(y, exact, given.values())


@each_case
@pytest.mark.parametrize("trains", [False, True])
def test_out_may_be_the_residual(name, trains, place):
    given, exact = case(name, place, trains=trains)
    out = given["residual"].clone()
    OPS.fused_out(out, **given | {"residual": out})
    assert_near(out, exact)
    if trains:
        assert_same_gradients(out, exact, given.values())


@each_case
def test_the_kernels_get_every_argument(name, monkeypatch):
    device, (given, exact), calls = open_or_skip("emulator", "sm_90a"), case(name), []

    def on_numpy(function):
        def call(*arguments, **options):
            calls.append(function)
            arrays = {key: v.numpy() if torch.is_tensor(v) else v for key, v in options.items()}
            return torch.from_numpy(function(*(v.numpy() if torch.is_tensor(v) else v for v in arguments), **arrays))

        return call

    for function in (operations.matmul, operations.matmul_experts):
        monkeypatch.setattr(operations, function.__name__, on_numpy(function))
    monkeypatch.setattr(backends.Stored, "runs_kernels", True)
    monkeypatch.setattr(
        backends.Stored, "weights", lambda own: qgen.Weights(FORMATS[own.format], own.data.numpy(), device)
    )
    assert_near(OPS.fused(**given), exact)
    assert len(calls) == 1


@each_case
@pytest.mark.parametrize("trains", [False, True])
def test_autocast_keeps_a_float32_residual(name, trains, place):
    given, exact = case(name, place, trains=trains)
    with torch.autocast(place, torch.bfloat16):
        y, without = OPS.fused(**given), OPS.fused(**given | {"residual": None})
    assert (y.dtype, without.dtype) == (torch.float32, torch.bfloat16)
    assert_near(y, exact)


@pytest.mark.parametrize(("name", "trains"), [("several", False), ("gate", False), ("mix", True)])
def test_opcheck(name, trains, place):
    given, exact = case(name, place, trains=trains)
    torch.library.opcheck(OPS.fused.default, (), given)
    torch.library.opcheck(OPS.fused_out.default, (torch.zeros(exact.shape, device=place),), given)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("several", {"residual": torch.ones(32)}, r"residual must be floats \[5, 32\]"),
        ("several", {"norm": torch.ones(1)}, r"norm must be floats \[256\]"),
        ("several", {"formats": []}, "at most 8 matrices"),
        ("several", {"mix": torch.ones(5)}, "mix needs experts"),
        ("several", {"eps": -1.0}, "eps must be"),
        ("gate", {"gate_format": None}, "needs both"),
        ("gate", {"activation": "relu"}, "unknown activation"),
        ("mix", {"ids": None}, "experts with ids"),
        ("mix", {"mix": torch.ones(5, 1)}, r"mix must be floats \[5, 2\]"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(name, change, cause):
    with pytest.raises(qgen.Error, match=cause):
        OPS.fused(**case(name)[0] | change)


def routing(place, trains=False):
    torch.manual_seed(0)
    x, router, norm = torch.randn(5, 256), torch.randn(6, 256) / 16, torch.randn(256)
    router[4] = router[1] = 0  # so that some logits tie
    return [tensor.to(place).requires_grad_(trains) for tensor in (x, router, norm)]


@pytest.mark.parametrize("weighting", WEIGHTINGS)
def test_the_router_chooses_as_the_kernel_does(weighting, place):
    x, router, norm = (tensor.numpy() for tensor in routing("cpu"))
    device = open_or_skip("emulator", "sm_90a")
    wanted = qgen.choose_experts(x, router, 3, norm=norm, eps=0.5, weighting=weighting, device=device)
    for trains in (False, True):
        x, router, norm = routing(place, trains)
        with torch.autocast(place, torch.bfloat16):
            found = OPS.choose_experts(x, router, 3, norm, 0.5, weighting)
        torch.testing.assert_close([part.cpu() for part in found], list(map(torch.from_numpy, wanted)))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_routers_gradients(is_compiled, place):
    x, router, norm = inputs = routing(place, trains=True)
    choose = torch.compile(OPS.choose_experts, fullgraph=True, backend="aot_eager", disable=not is_compiled)
    ids, mix = choose(x, router, 2, norm, weighting="softmax")
    logits = functional.rms_norm(x.double(), [256], norm.double(), 1e-5) @ router.double().T
    assert_same_gradients(mix, logits.softmax(-1).gather(-1, ids.long()), inputs)


def test_the_routers_opcheck(place):
    """To check traced gradients, opcheck adds all results into the first, which it cannot if that holds integers."""
    for trains, only in [(False, {}), (True, {"test_utils": ["test_schema", "test_autograd_registration"]})]:
        x, router, norm = routing(place, trains)
        torch.library.opcheck(OPS.choose_experts.default, (x, router, 2, norm), **only)


def block(place):
    """A mixture of experts that adds its result to its input in place."""
    (_, router, norm), operands = routing(place), packed("Q8_0", 6, 256, place=place).operands()
    weights = [[operand] for operand in operands]

    def add(h):
        ids, mix = OPS.choose_experts(h, router, 2, norm)
        OPS.fused_out(h, h[:, None], *weights, ids, norm, mix=mix, residual=h)
        return OPS.fused(h[:, None], *weights, ids, mix=mix)

    return add


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compile_makes_one_graph(mode, place):
    add, x = block(place), routing(place)[0]
    compiled = torch.compile(add, fullgraph=True, backend="inductor" if place == "cuda" else "aot_eager")
    with mode():
        ours, eager = x.clone(), x.clone()
        assert torch.equal(compiled(ours), add(eager))
    assert torch.equal(ours, eager) and not torch.equal(ours, x)


@pytest.mark.gpu
def test_cuda_graphs():
    add, h = block("cuda"), routing("cuda")[0]
    add(h)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = add(h)
    for _ in range(3):
        expected = add(h.normal_().clone())
        graph.replay()
        assert torch.equal(y, expected)


def test_experts_mix_inside_their_last_product_unless_they_train(monkeypatch):
    experts = Experts(packed("Q4_0", 3, 256), packed("Q8_0", 3, 256), packed("Q8_0", 3, 256))
    x, ids, mix = torch.randn(2, 256), torch.tensor([[0, 2], [1, 0]]), torch.rand(2, 2)
    run, products = Product.run, []
    monkeypatch.setattr(Product, "run", lambda product, out: products.append(product) or run(product, out))
    y = experts(x, ids, mix)
    assert [product.mix is mix for product in products] == [False, True]
    trained = experts(x, ids, mix.requires_grad_())
    assert trained.requires_grad
    assert_near(trained, y.double(), 1e-5)
