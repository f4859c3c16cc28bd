import subprocess
import sys

import pytest
import torch
from torch.nn import functional

import qgen
from qgen.codegen import cases
from qgen.torch import Packed
from qgen.torch.operators import backends, ops

FORMAT = qgen.load_format("IQ4_KS")


def packed(place, *shape, seed=0):
    data = cases.ordinary_weights(FORMAT, int(torch.Size(shape).numel()), 256, seed).reshape(*shape, -1)
    return Packed(FORMAT, data, place)


def calls(place, dtype=torch.float32):
    """For each operator: its arguments, and the same function of x and the biases on dense weights."""
    torch.manual_seed(0)
    up, gate, stack, gates = (packed(place, *shape, seed=n) for n, shape in enumerate([(40,), (40,), (3, 40), (3, 40)]))
    x = (torch.randn(5, 1, 256, device=place, dtype=dtype) / 1000).requires_grad_()
    bias, gate_bias = (torch.randn(40, device=place, dtype=dtype, requires_grad=True) for _ in range(2))
    biases = torch.randn(3, 40, device=place, dtype=dtype, requires_grad=True)
    ids = torch.tensor([[0, 2], [1, 1], [2, -1], [0, 1], [2, 0]], device=place)

    def dense(weights, bias):
        return functional.linear(x.double(), weights.dequantize().double(), bias.double())

    def routed(weights, bias):
        y = torch.einsum("tc,tkrc->tkr", x[:, 0].double(), weights.dequantize().double()[ids])
        return (y if bias is None else y + bias.double()[ids]) * (ids >= 0)[..., None]

    return {
        "matmul": (ops.matmul, (x, *up.operands(), bias), dense(up, bias)),
        "experts": (ops.matmul_experts, (x, *stack.operands(), biases, ids), routed(stack, biases)),
        "gated": (
            ops.gated,
            (x, *up.operands(), bias, None, gate.operands()[0], gate_bias, "silu"),
            dense(up, bias) * functional.silu(dense(gate, gate_bias)),
        ),
        "gated experts": (
            ops.gated,
            (x, *stack.operands(), None, ids, gates.operands()[0], biases, "gelu_tanh"),
            routed(stack, None) * functional.gelu(routed(gates, biases), approximate="tanh"),
        ),
    }


each_product = pytest.mark.parametrize("name", ["matmul", "experts", "gated", "gated experts"])


def assert_near(result, exact, bar=0.025):
    assert result.shape == exact.shape
    assert (result.double() - exact).norm() < bar * exact.norm()


@each_product
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_values_and_gradients(name, dtype, place, monkeypatch):
    monkeypatch.setitem(backends._SLAB_WEIGHTS, place, 24 * 256)
    op, arguments, exact = calls(place, dtype)[name]
    y = op(*arguments)
    assert y.dtype == dtype
    assert_near(y, exact)
    leaves, gradient = [a for a in arguments if torch.is_tensor(a) and a.requires_grad], torch.randn_like(y)
    found, wanted = (torch.autograd.grad(result, leaves, gradient.to(result)) for result in (y, exact))
    for one, other in zip(found, wanted, strict=True):
        assert_near(one, other.double())


@each_product
def test_opcheck(name, place):
    op, arguments, _ = calls(place)[name]
    torch.library.opcheck(op, arguments)


def test_embedding_and_its_opcheck(place):
    weights, ids = packed(place, 40), torch.tensor([[39, 0], [8, 8]], device=place)
    arguments = (ids, *weights.operands(), torch.bfloat16)
    assert torch.equal(ops.embedding(*arguments), weights.dequantize()[ids].bfloat16())
    torch.library.opcheck(ops.embedding, arguments)


@each_product
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(name, dtype, place):
    op, arguments, exact = calls(place)[name]
    with torch.autocast(place, dtype):
        y = op(*arguments)
    assert y.dtype == dtype
    assert_near(y, exact)
    y.sum().backward()
    assert arguments[0].grad.dtype == torch.float32


def test_a_product_saves_only_its_packed_weights(place):
    op, arguments, _ = calls(place)["matmul"]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        op(*arguments)
    assert [tensor.data_ptr() for tensor in saved] == [arguments[1].data_ptr()]


def test_importing_qgen_does_not_import_torch():
    program = "import qgen, qgen.cli, sys; assert not {'torch', 'transformers'} & set(sys.modules); qgen.torch.Linear"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_clamped_activation_and_its_gradients(place):
    """The biases put a part of the values past each clamp. None lies so near one that rounding could move it across."""
    _, (x, data, format, shape, _, ids, gate, _, _), _ = calls(place)["gated experts"]
    levels = torch.tensor([-12.0, -2, 0.5, 3, 12], device=place)
    bias, gate_bias = (levels[torch.randint(5, (3, 40))].requires_grad_() for _ in range(2))
    x = (x.detach() / 10).requires_grad_()
    y = ops.gated(x, data, format, shape, bias, ids, gate, gate_bias, "clamped_swiglu")
    up, gating = (ops.matmul_experts(x, w, format, shape, b, ids) for w, b in ((data, bias), (gate, gate_bias)))
    exact = (up.clamp(-7, 7) + 1) * gating.clamp(max=7) * torch.sigmoid(1.702 * gating.clamp(max=7))
    assert_near(y, exact.double())
    gradient = torch.randn_like(y)
    for found, wanted in zip(
        *(torch.autograd.grad(z, (x, bias, gate_bias), gradient) for z in (y, exact)), strict=True
    ):
        assert_near(found, wanted.double())
