"""quantize_model on the models of transformers and diffusers."""

import copy
import tracemalloc

import huggingface_hub
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune

import qgen
from qgen.torch import Experts, Linear, quantize_model, swapping

IDS = torch.arange(3, 90, 7)[None]


def tiny(kind, **changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "head_dim": 32}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(kind, **sizes | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def bytes_of(model):
    return {key: value for key, value in model.state_dict().items() if key.endswith(".data")}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"skip": ["lm-head"]}, "'lm-head' in skip matches no layer; the nearest name is 'lm_head'"),
        ({"skip": "qproj"}, "nearest name is 'q_proj'"),
        ({"skip": ["lm_head", "layers.1.*"]}, r"'layers.1.\*' in skip"),
        ({"skip": [2]}, "not int"),
        ({"importance": {"lm_head.weight": torch.ones(64)}}, "in importance names no layer .* is 'lm_head'"),
        ({"importance": {"model.norm": torch.ones(64)}}, "in importance names no layer"),
        ({"importance": {"lm_head": torch.ones(63)}}, "importance of lm_head needs one value for each of 64"),
    ],
)
def test_a_name_that_means_nothing_is_refused(options, cause):
    model = tiny("llama")
    with pytest.raises(qgen.Error, match=cause):
        quantize_model(model, "Q8_0", **options)
    assert not bytes_of(model)


def test_a_format_without_a_scale_gets_one_for_each_row():
    dense, x = nn.Linear(64, 8, bias=False).requires_grad_(False), torch.eye(64)
    dense.weight *= 1e-4
    assert (quantize_model(dense, "F8_E4M3")(x) - dense(x)).norm() < 0.03 * dense(x).norm()


def test_a_layer_is_quantized_in_slabs_to_the_same_bytes(monkeypatch):
    monkeypatch.setattr(swapping, "CPU_WEIGHTS", 1 << 13)  # the layer is 64 slabs, as one of 8192 x 8192 would be
    layer, importance = nn.Linear(512, 1024, dtype=torch.bfloat16), torch.rand(512)
    whole = qgen.load_format("Q8_0").quantize(layer.weight.detach().float().numpy(), importance.numpy())
    tracemalloc.start()
    try:
        packed = quantize_model(layer, "Q8_0", importance={"": importance}).packed
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 5 * layer.weight.numel()
    assert (packed.packed() == whole).all()


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_pytorch_tanh"])
def test_experts_are_packed(activation, place):
    model = tiny("mixtral", hidden_act=activation, num_local_experts=4).to(place)
    dense, count = model.model.layers[0].mlp.experts, model.num_parameters()
    experts = quantize_model(model, "Q8_0").model.layers[0].mlp.experts
    assert isinstance(experts, Experts)
    assert experts.activation == activation.replace("_pytorch", "")
    inputs = [t.to(place) for t in (torch.randn(3, 64), torch.tensor([[0, 3], [2, 1], [3, 2]]), torch.rand(3, 2))]
    assert (experts(*inputs) - dense(*inputs)).norm() < 0.03 * dense(*inputs).norm()
    assert model.num_parameters() == count
    assert model(IDS.to(place)).logits.isfinite().all()


def test_gpt_oss_experts_are_packed_with_their_biases_and_clamps(place):
    model = tiny("gpt_oss", num_local_experts=4).to(place)
    dense = model.model.layers[0].mlp.experts
    for bias in (dense.gate_up_proj_bias, dense.down_proj_bias):
        bias.data.normal_(std=6)
    experts = quantize_model(model, "Q8_0").model.layers[0].mlp.experts
    assert experts.activation == "clamped_swiglu"
    inputs = [t.to(place) for t in (torch.randn(3, 64), torch.tensor([[0, 3], [2, 1], [3, 2]]), torch.rand(3, 2))]
    assert (experts(*inputs) - dense(*inputs)).norm() < 0.02 * dense(*inputs).norm()


def test_experts_take_skip_and_importance():
    model, name = tiny("mixtral", num_local_experts=2), "model.layers.0.mlp.experts"
    for skip in ("experts", "experts.down_proj"):
        assert not isinstance(quantize_model(copy.deepcopy(model), "Q8_0", skip=skip).get_submodule(name), Experts)
    importance, down = torch.rand(2, 96) ** 4, model.get_submodule(name).down_proj
    quantize_model(model, "Q4_0", importance={f"{name}.down_proj": importance})
    wanted = qgen.load_format("Q4_0").quantize(down.numpy(), importance[:, None].numpy())
    assert (model.get_submodule(name).down.packed() == wanted).all()


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("mixtral", {"hidden_act": "relu"}), ("llama4_text", {"intermediate_size_mlp": 64})],
)
def test_experts_that_compute_something_else_stay_dense(kind, changes):
    model = tiny(kind, num_local_experts=4, **changes)
    with pytest.warns(UserWarning, match="Experts does not compute what qgen's Experts does, and stays dense"):
        quantize_model(model, "Q8_0")
    assert not any(isinstance(module, Experts) for module in model.modules())
    assert isinstance(model.lm_head, Linear)


def test_experts_that_clamp_stay_dense():
    experts = tiny("mixtral", num_local_experts=2).model.layers[0].mlp.experts
    plain = experts._apply_gate
    experts._apply_gate = lambda both: plain(both.clamp(max=100))
    with pytest.warns(UserWarning, match="stays dense"):
        assert quantize_model(experts, "Q8_0") is experts


@pytest.mark.parametrize(("kind", "router"), [("qwen2_moe", "shared_expert_gate"), ("hunyuan_v1_moe", "gate.wg")])
def test_routers_stay_dense_and_take_a_state_dict_that_holds_them_packed(kind, router):
    sizes = {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    model, name = quantize_model(tiny(kind, **sizes), "Q8_0"), f"model.layers.0.mlp.{router}"
    assert [path for path, module in model.named_modules() if type(module) is nn.Linear] == [name]
    stored = copy.deepcopy(model)
    stored.set_submodule(name, layer := quantize_model(tiny(kind, **sizes).get_submodule(name), "Q4_0"))
    model.load_state_dict(stored.state_dict())
    assert torch.equal(model.get_submodule(name).weight, layer.packed.dequantize())


def test_a_gate_without_experts_is_no_router():
    assert isinstance(quantize_model(nn.ModuleDict({"gate": nn.Linear(32, 32)}), "Q8_0").gate, Linear)


def test_hooks_move_to_the_packed_layer_and_their_handles_still_work():
    model, seen, x = nn.Sequential(nn.Linear(32, 32)), [], torch.ones(32, requires_grad=True)
    handle = model[0].register_forward_hook(lambda layer, args, kwargs, y: 2 * y, with_kwargs=True)
    model[0].register_forward_pre_hook(lambda layer, _: seen.append(layer))
    model[0].register_full_backward_hook(lambda layer, *_: seen.append(layer))
    (doubled := quantize_model(model, "Q8_0")(x)).sum().backward()
    assert seen == [model[0]] * 2
    handle.remove()
    assert torch.equal(doubled, 2 * model(x))


def test_accelerates_hook_moves_too():
    hooks, layer = pytest.importorskip("accelerate.hooks"), nn.Linear(32, 32)
    hook = hooks.ModelHook()
    hook.post_forward = lambda layer, y: type(layer)
    assert quantize_model(hooks.add_hook_to_module(layer, hook), "Q8_0")(torch.ones(32)) is Linear


@pytest.mark.parametrize(
    ("attach", "cause"),
    [
        (lambda layer: setattr(layer, "forward", torch.sin), "a `forward` of its own"),
        (lambda layer: layer.register_state_dict_pre_hook(print), "hooks on its state dict"),
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), "weights that a hook computes"),
    ],
)
def test_what_cannot_move_to_a_packed_layer_is_refused(attach, cause):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    attach(model[1])
    with pytest.raises(qgen.Error, match=f"layer 1 has {cause}"):
        quantize_model(model, "Q8_0")
    assert type(model[0]) is nn.Linear
    assert type(quantize_model(model, "Q8_0", skip="1")[0]) is Linear


def test_the_logits_are_float32():
    assert quantize_model(tiny("llama").bfloat16(), "Q8_0")(IDS).logits.dtype == torch.float32


def test_num_parameters_counts_packed_weights_but_not_as_trainable():
    model = tiny("llama").requires_grad_()
    counts = model.num_parameters(), model.num_parameters(exclude_embeddings=True)
    quantize_model(model, "Q8_0").set_input_embeddings(qgen.torch.Embedding(copy.deepcopy(model.lm_head.packed)))
    assert (model.num_parameters(), model.num_parameters(exclude_embeddings=True)) == counts
    assert model.num_parameters(only_trainable=True) == 3 * 64


def test_a_dense_embedding_is_resized_with_a_packed_output_layer():
    model = quantize_model(tiny("llama"), "Q8_0")
    before, head = model(IDS).logits, model.lm_head
    assert model.resize_token_embeddings(96).num_embeddings == model.config.vocab_size == 96
    assert model.lm_head is head
    assert model.resize_token_embeddings(pad_to_multiple_of=64).num_embeddings == model.lm_head.packed.shape[0] == 128
    torch.testing.assert_close(model(IDS).logits[..., :96], before)


def test_a_model_of_which_only_a_part_was_quantized_is_not_saved(tmp_path):
    class Mine(nn.Sequential, huggingface_hub.PyTorchModelHubMixin):
        pass

    model, mine = tiny("llama"), Mine(nn.Linear(32, 32))
    model.save_pretrained(tmp_path / "dense")
    quantize_model(model.model.layers[0].mlp, "Q8_0")
    for each in (model, quantize_model(mine, "Q8_0")):
        with pytest.raises(qgen.Error, match="could not read packed layers back"):
            each.save_pretrained(tmp_path / "packed")
    assert [path.name for path in tmp_path.iterdir()] == ["dense"]


def test_diffusers_saves_no_model_or_pipeline_that_it_could_not_load(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"], "block_out_channels": [32]}
    model, fresh = (diffusers.UNet2DModel(8, layers_per_block=1, **blocks).eval() for _ in range(2))
    pipeline, count = diffusers.DDPMPipeline(model, diffusers.DDPMScheduler()), model.num_parameters()
    pipeline.save_pretrained(tmp_path / "dense")
    assert bytes_of(quantize_model(model, "Q8_0")) and model.num_parameters() == count
    for each in (model, pipeline):
        with pytest.raises(qgen.Error, match="could not read packed layers back"):
            each.save_pretrained(tmp_path / "packed")
    assert not (tmp_path / "packed").exists()
    quantize_model(fresh, "Q8_0").load_state_dict(model.state_dict())
    x = torch.randn(1, 3, 8, 8)
    assert torch.equal(fresh(x, 5).sample, model(x, 5).sample)
