import copy
import io

import pytest
import safetensors.torch
import torch
from support import MY3, format_from
from torch import nn

import qgen
from qgen.torch import Embedding, Experts, Linear, Packed, quantize_model
from qgen.torch.layers import GatedMlp


def packed(fmt, *shape, seed=0):
    fmt = qgen.load_format(fmt) if isinstance(fmt, str) else fmt
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / shape[-1] ** 0.5
    return Packed(fmt, fmt.quantize(values.numpy()))


def assert_near(result, exact, bar=0.02):
    assert (result.cpu().float() - exact.cpu()).norm() < bar * exact.norm()


class Small(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.embedding = Embedding(packed("IQ4_KS", 50, 256, seed=seed))
        self.experts = Experts(*(packed("Q8_0", 3, *shape, seed=seed) for shape in ((64, 256), (64, 256), (256, 64))))
        self.head = Linear(self.embedding.packed, torch.arange(50.0) / 1000)

    def forward(self, ids):
        x = self.embedding(ids)
        weights, chosen = (x[:, :3].float() + ids[:, None] % 3 * torch.arange(3, device=x.device)).topk(2)
        return self.head(x + self.experts(16 * x, chosen, weights.softmax(-1)))


IDS = torch.tensor([3, 49, 0, 17])


def test_linear_is_a_linear(place):
    layer, x = Linear(packed("Q4_K", 40, 256), torch.randn(40)), torch.randn(2, 3, 256)
    exact = x @ layer.packed.dequantize().T + layer.bias.detach()
    assert isinstance(layer, nn.Linear)
    assert_near(layer.to(place)(x.to(place)), exact)
    assert (layer.weight.shape, layer.weight.dtype, layer.weight.device.type) == ((40, 256), torch.float32, place)
    with pytest.raises(qgen.Error, match="has no values"):
        x.to(place) @ layer.weight.T


def test_moves_and_casts_leave_the_bytes_alone_and_shared(place):
    model = Small()
    before, y = model.embedding.packed.packed().copy(), model(IDS).detach()
    assert model.to(place).half().type(torch.bfloat16).embedding(IDS.to(place)).dtype == torch.bfloat16
    assert_near(model(IDS.to(place)), y, 0.05)
    assert model.head.packed is model.embedding.packed
    assert (model.cpu().head.packed.packed() == before).all()


def test_a_state_dict_holds_gguf_bytes_and_survives_saving(place):
    model, other = Small().to(place), Small(seed=1).to(place)
    state = model.state_dict()
    assert torch.equal(state["head.packed.data"], packed("IQ4_KS", 50, 256).data)
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save({k: v.clone() for k, v in state.items()})))
    torch.save(model, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    on_meta = Small(seed=1).to("meta")
    on_meta.load_state_dict(state, assign=True)
    for twin in (other, unpickled, copy.deepcopy(model), on_meta.to(place)):
        assert torch.equal(twin(IDS.to(place)), model(IDS.to(place)))


def test_a_pickled_model_opens_on_the_cpu_as_gguf_bytes(place):
    model = Small()
    before, y = model.head.packed.data, model(IDS)
    torch.save(model.to(place), file := io.BytesIO())
    twin = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    assert torch.equal(twin.head.packed.data, before)
    assert twin.head.packed is twin.embedding.packed
    assert torch.equal(twin(IDS), y)


def test_a_state_dict_of_version_1_loads():
    layer, data = Linear(packed("Q4_0", 1, 32)), torch.tensor([[0, 0x3C, *[0x9A] * 16]], dtype=torch.uint8)
    identity = torch.tensor(list(b'{"version": 1, "name": "Q4_0"}'), dtype=torch.uint8)
    layer.load_state_dict({"packed.data": data, "packed.format": identity})
    assert layer(torch.ones(32)).item() == 16 * 2 + 16 * 1
    assert torch.equal(layer.state_dict()["packed.format"], identity)


def test_bytes_of_another_format_are_refused(tmp_path):
    layer = Linear(packed("Q4_0", 16, 256))
    state, before = Linear(packed("Q4_K", 16, 256)).state_dict(), layer.packed.packed().copy()
    assert state["packed.data"].shape == before.shape
    for given, cause in [
        (state, "it is in Q4_K, but this layer holds Q4_0"),
        ({"packed.data": state["packed.data"]}, "does not say which format"),
        (state | {"packed.format": state["packed.format"][:-1]}, "damaged"),
        (Linear(packed("Q4_0", 8, 256)).state_dict(), r"\[8, 144\]"),
    ]:
        with pytest.raises(qgen.Error, match=cause):
            layer.load_state_dict(given, strict=False)
    assert (layer.packed.packed() == before).all()

    texts = (MY3, MY3.replace("An example", "Reworded"), MY3.replace("47]", "48]"))
    mine, reworded, changed = (Linear(packed(format_from(text, tmp_path), 16, 256, seed=len(text))) for text in texts)
    reworded.load_state_dict(mine.state_dict())
    assert torch.equal(reworded.packed.data, mine.packed.data)
    with pytest.raises(qgen.Error, match="another format of that name"):
        changed.load_state_dict(mine.state_dict())


def test_compile_makes_one_graph(place):
    model, ids = Small().to(place), IDS.to(place)
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if place == "cuda" else "aot_eager")
    compiled(ids).sum().backward()
    assert torch.equal(model.head.bias.grad.cpu(), torch.full((50,), 4.0))
    assert_near(compiled(ids), model(ids))


@pytest.mark.gpu
def test_cuda_graphs():
    model, ids = Small().cuda().requires_grad_(False), IDS.cuda()
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(ids)
    for _ in range(4):
        ids.add_(7).remainder_(50)
        graph.replay()
        assert torch.equal(y, model(ids))
        assert_near(compiled(ids), y)


@pytest.mark.gpu
def test_accelerates_device_map():
    accelerate = pytest.importorskip("accelerate")
    model = nn.Sequential(*(Linear(packed("Q8_0", 64, 64)) for _ in range(2)))
    exact = model(x := torch.randn(3, 64))
    assert_near(accelerate.dispatch_model(model, {"0": 0, "1": "cpu"})(x), exact)


def test_quantize_model_swaps_the_layers_of_any_model(place, tmp_path):
    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
    model = nn.Sequential(nn.Embedding(32, 128), encoder, nn.Linear(128, 96), nn.Linear(96, 128), nn.Linear(128, 32))
    model[4].weight = model[0].weight
    ids = torch.arange(10, device=place)[None]
    with torch.no_grad():
        exact = model.eval().to(place)(ids)
        with pytest.warns(UserWarning, match="96 columns do not fit MY3, and get IQ4_NL"):
            assert quantize_model(model, format_from(MY3, tmp_path), skip=["linear2"]) is model
        assert_near(model(ids), exact, 0.25)
    formats = {name: module.packed.format.name for name, module in model.named_modules() if isinstance(module, Linear)}
    assert formats == {"1.linear1": "MY3", "2": "MY3", "3": "IQ4_NL"}


def test_a_refusal_names_the_layer_and_leaves_the_model_whole():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    nn.init.constant_(model[1].weight, torch.nan)
    with pytest.raises(qgen.Error, match="tensor 1: the weights hold a NaN"):
        quantize_model(model, "Q4_0")
    assert type(model[0]) is nn.Linear
    assert type(quantize_model(model[0], "Q4_0")) is Linear


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
@pytest.mark.parametrize("is_global", [False, True])
def test_hooks_on_a_fused_layer_are_called(kind, is_global):
    mlp, seen = GatedMlp(*(Linear(packed("Q8_0", 32, 32, seed=seed)) for seed in range(3)), "silu"), []
    exact = mlp(x := torch.randn(2, 32, requires_grad=True))
    owner, name = (nn.modules.module, f"module_{kind}") if is_global else (mlp.gate_proj, kind)
    with getattr(owner, f"register_{name}_hook")(lambda layer, *_: seen.append(layer)):
        (y := mlp(x)).sum().backward()
    assert seen.count(mlp.gate_proj) == 1
    assert_near(y, exact, 1e-6)


def test_an_unwatched_block_compiles_to_one_gated_product_and_a_replaced_forward_is_called():
    mlp, graphs = GatedMlp(*(Linear(packed("Q8_0", 32, 32, seed=seed)) for seed in range(3)), "silu"), []
    x = torch.randn(2, 32)
    assert torch.compile(mlp, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)(x).any()
    assert [graphs[0].count(f"torch.ops.qgen.{name}") for name in ("fused", "matmul")] == [1, 1]
    mlp.up_proj.forward = torch.zeros_like
    assert not mlp(x).any()


def test_no_change_to_a_packed_weight_is_lost_in_silence():
    layer = Linear(packed("Q8_0", 8, 32))
    assert torch.equal(layer.weight[[5, -1]], layer.packed.dequantize()[[5, -1]])
    for change in [
        lambda: setattr(layer.weight, "data", torch.zeros(8, 32)),
        lambda: setattr(layer.weight, "requires_grad", True),
        lambda: layer.weight.requires_grad_(),
        lambda: layer.weight[3].zero_(),
        lambda: layer.weight.data.zero_(),
        lambda: layer.weight.__setitem__([3], 0),
    ]:
        with pytest.raises(qgen.Error, match="packed"):
            change()
