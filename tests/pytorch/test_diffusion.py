"""A tiny Flux, loaded from a GGUF file by diffusers, with its own layers and with ours."""

import copy
import weakref

import gguf
import pytest
import torch
from models import write_model
from torch import nn

import qgen
from qgen.torch import Linear, pack_gguf_layers
from qgen.torch.packed import packed_in

diffusers = pytest.importorskip("diffusers")

SIZES = {"num_layers": 1, "num_single_layers": 2, "attention_head_dim": 64, "num_attention_heads": 4}
SIZES |= {"in_channels": 32, "joint_attention_dim": 96, "pooled_projection_dim": 40, "axes_dims_rope": (16, 24, 24)}
ADAPTED = "transformer_blocks.0.attn.to_q", "single_transformer_blocks.1.proj_out", "norm_out.linear"
GROUPS = {
    "blocks": {"offload_type": "block_level", "num_blocks_per_group": 2},
    "leaves": {"offload_type": "leaf_level", "low_cpu_mem_usage": True},
    "disk": {"offload_type": "block_level", "num_blocks_per_group": 1, "offload_to_disk_path": "offloaded"},
    "streamed blocks": {"offload_type": "block_level", "num_blocks_per_group": 1, "use_stream": True},
    "streamed leaves": {"offload_type": "leaf_level", "use_stream": True, "record_stream": True},
    "staged leaves": {"offload_type": "leaf_level", "use_stream": True, "low_cpu_mem_usage": True},
}


def stored(name, values):
    """A mix of formats and of plain floats, as in the files that people share."""
    if values.ndim == 1 or values.shape[1] % 32:
        return values if values.ndim == 1 else values.astype("float16")
    if name.startswith(("norm_out", "proj_out")):
        return gguf.quantize(values, gguf.GGMLQuantizationType.BF16), gguf.GGMLQuantizationType.BF16
    fmt = qgen.load_format("Q5_1" if values.shape[1] % 256 else "Q8_0" if "attn" in name else "Q4_K")
    return fmt.quantize(values), gguf.GGMLQuantizationType(fmt.id)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("flux"), diffusers.FluxTransformer2DModel(**SIZES)
    model.save_config(folder)
    write_model(folder / "flux.gguf", {name: stored(name, v.numpy()) for name, v in model.state_dict().items()}, "flux")
    return folder


@pytest.fixture
def load(folder):
    def load(dtype=torch.float32):
        quantization = diffusers.GGUFQuantizationConfig(compute_dtype=dtype)
        transformer = diffusers.FluxTransformer2DModel.from_single_file(
            str(folder / "flux.gguf"), config=str(folder), quantization_config=quantization, torch_dtype=dtype
        )
        absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
        pipeline = diffusers.FluxPipeline(
            diffusers.FlowMatchEulerDiscreteScheduler(), transformer=transformer, **absent
        )
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    return load


def draw(pipeline):
    """What two steps add to the noise."""
    random = torch.Generator().manual_seed(1)
    columns = pipeline.transformer.config.in_channels
    shapes = {"latents": (1, 64, columns), "prompt_embeds": (1, 24, 96), "pooled_prompt_embeds": (1, 40)}
    place, dtype = pipeline._execution_device, pipeline.transformer.dtype
    inputs = {name: torch.randn(shape, generator=random).to(place, dtype) for name, shape in shapes.items()}
    (latents,) = pipeline(**inputs, height=128, width=128, num_inference_steps=2, output_type="latent").images
    return (latents.float() - inputs["latents"][0].float()).cpu()


def error(result, exact):
    return ((result - exact).norm() / exact.norm()).item()


def bar(place):
    """diffusers decodes in float16. The kernels round one token to int8, as in the layers that take the time step."""
    return 2e-3 if place == "cpu" else 2e-2


def lora(model, names=ADAPTED, more_columns=0):
    random, state = torch.Generator().manual_seed(2), {}
    for name in names:
        layer = model.get_submodule(name)
        for part, shape in ("A", (4, layer.in_features + more_columns)), ("B", (layer.out_features, 4)):
            state[f"transformer.{name}.lora_{part}.weight"] = 0.2 * torch.randn(shape, generator=random)
    return state


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_output_and_the_bytes_stay_the_same(place, dtype, load, folder):
    pipeline = load(dtype).to(place)
    exact, model = draw(pipeline), pipeline.transformer
    assert pack_gguf_layers(model) is model
    assert error(draw(pipeline), exact) < (bar(place) if dtype == torch.float32 else 0.03)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    dense = {name: layer for name, layer in layers.items() if type(layer) is not Linear}
    assert set(dense) == {"time_text_embed.text_embedder.linear_1", "norm_out.linear", "proj_out"}
    assert {(type(layer), layer.weight.dtype) for layer in dense.values()} == {(nn.Linear, dtype)}
    file = qgen.read_gguf(folder / "flux.gguf")
    for name in layers.keys() - dense.keys():
        assert (layers[name].packed.packed() == file[f"{name}.weight"].packed).all()


def test_it_moves_between_devices_and_copies(place, load):
    pipeline = load()
    exact = draw(pipeline)
    pack_gguf_layers(pack_gguf_layers(pipeline.transformer))
    for device in (place, "cpu", place):
        pipeline.transformer = copy.deepcopy(pipeline.transformer).to(device)
        assert {packed.data.device.type for packed in packed_in(pipeline.transformer)} == {device}
        assert error(draw(pipeline), exact) < bar(device)


def test_old_weights_are_freed_as_it_goes(load, monkeypatch):
    model, alive = load().transformer, []
    old = [weakref.ref(layer) for layer in model.modules() if type(layer).__name__ == "GGUFLinear"]
    monkeypatch.setattr("qgen.torch.diffusion.move_hooks", lambda *_: alive.append(sum(bool(ref()) for ref in old)))
    pack_gguf_layers(model)
    assert alive == list(range(len(old), 0, -1))


@pytest.mark.parametrize("is_packed_first", [False, True])
def test_a_lora_loads_before_or_after(place, is_packed_first, load):
    theirs, ours = load().to(place), load().to(place)
    plain, adapter = draw(theirs), lora(theirs.transformer)
    theirs.load_lora_weights(dict(adapter))
    exact = draw(theirs)
    assert error(plain, exact) > 5 * bar("cuda")
    if is_packed_first:
        pack_gguf_layers(ours.transformer)
    ours.load_lora_weights(adapter)
    pack_gguf_layers(ours.transformer)
    assert type(ours.transformer.get_submodule(ADAPTED[0]).base_layer) is Linear
    with pytest.raises(qgen.Error, match="cannot be fused"):
        ours.fuse_lora(lora_scale=3.0)
    assert error(draw(ours), exact) < bar(place)
    ours.unload_lora_weights()
    assert error(draw(ours), plain) < bar(place)


@pytest.mark.parametrize("more_columns", [32, -16])
def test_a_lora_of_another_width_acts_as_on_the_dense_model(more_columns, load):
    dense, ours = load(), load()
    dense.transformer.dequantize()
    for pipeline in (dense, ours):
        pipeline.transformer.register_to_config(out_channels=32)
    pack_gguf_layers(ours.transformer)
    for pipeline in (dense, ours):
        pipeline.load_lora_weights(lora(pipeline.transformer, ["x_embedder"], more_columns))
    x = torch.randn(5, 32 + max(more_columns, 0))
    assert error(ours.transformer.x_embedder(x), dense.transformer.x_embedder(x)) < bar("cpu")


def test_diffusers_dequantize_gives_dense_layers(load):
    pipeline = load()
    exact = draw(pipeline)
    pack_gguf_layers(pipeline.transformer).dequantize()
    assert not packed_in(pipeline.transformer)
    assert error(draw(pipeline), exact) < bar("cpu")


@pytest.fixture
def accelerator(place, monkeypatch):
    """Lets diffusers take the CPU for one. It would call that "cpu:0", which accelerate cannot use."""
    offload = pytest.importorskip("accelerate").cpu_offload
    if place == "cpu":
        monkeypatch.setattr("diffusers.pipelines.pipeline_utils.get_device", lambda: torch.device("cpu"))
        monkeypatch.setattr("accelerate.cpu_offload", lambda model, _, **options: offload(model, "cpu", **options))


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("way", ["model", "model, before packing", "sequential", *GROUPS])
def test_offloading(place, way, load, tmp_path, monkeypatch):
    if place == "cpu" and GROUPS.get(way, {}).get("use_stream"):
        pytest.skip("streams need a GPU")
    monkeypatch.chdir(tmp_path)
    theirs, ours = load(), load()
    plain, adapter, model = draw(theirs), lora(theirs.transformer), ours.transformer
    if way == "model, before packing":
        ours.enable_model_cpu_offload(device=place)
    pack_gguf_layers(model)
    if way in GROUPS:
        model.enable_group_offload(torch.device(place), **GROUPS[way])
    elif way != "model, before packing":
        getattr(ours, f"enable_{way}_cpu_offload")(device=place)
    assert all(packed.is_offloaded for packed in packed_in(model))
    assert error(draw(ours), plain) < bar(place)
    with monkeypatch.context() as patches:
        patches.setattr(qgen.torch.Packed, "_placed", lambda *_: pytest.fail("a visit to the GPU repacked weights"))
        assert error(draw(ours), plain) < bar(place)
    assert all(packed.data.is_cpu for packed in packed_in(model))
    if way != "disk":  # diffusers would read a dense model's adapter from the files that it wrote without one
        for pipeline in (theirs, ours):
            pipeline.load_lora_weights(dict(adapter))
        assert error(draw(ours), draw(theirs)) < bar(place)
        assert all(packed.data.is_cpu for packed in packed_in(model))


@pytest.mark.usefixtures("accelerator")
def test_sequential_offloading_of_a_model_with_parameters_of_its_own(place, load):
    """diffusers then tells accelerate to offload buffers too."""
    pipeline = load()
    exact = draw(pipeline)
    pack_gguf_layers(pipeline.transformer).table = nn.Parameter(torch.ones(3))
    pipeline.enable_sequential_cpu_offload(device=place)
    assert error(draw(pipeline), exact) < bar(place)
    pipeline.remove_all_hooks()
    assert error(draw(pipeline), exact) < bar("cpu")


@pytest.mark.gpu
def test_offloaded_weights_can_be_saved_and_loaded(load):
    pipeline = load()
    model = pack_gguf_layers(pipeline.transformer)
    state = copy.deepcopy(model.state_dict())
    model.enable_group_offload(torch.device("cuda"), **GROUPS["streamed leaves"])
    exact = draw(pipeline)
    assert all(torch.equal(values.cpu(), state[name]) for name, values in model.state_dict().items())
    model.load_state_dict(state | {"x_embedder.packed.data": torch.zeros_like(state["x_embedder.packed.data"])})
    assert error(draw(pipeline), exact) > 0.1
    model.load_state_dict(state)
    assert error(draw(pipeline), exact) < 1e-4


def test_what_cannot_be_packed_is_refused_and_left_as_it_was(load):
    with pytest.raises(qgen.Error, match=r"such as pipeline\.transformer, not a FluxPipeline"):
        pack_gguf_layers(load())
    with pytest.warns(UserWarning, match="nothing was packed"):
        pack_gguf_layers(nn.Sequential(nn.Linear(32, 32)))
    for spoil, cause in [
        (lambda model: model.enable_group_offload(torch.device("cpu"), **GROUPS["blocks"]), "group offloading holds"),
        (lambda model: setattr(model.proj_out, "forward", print), "proj_out has a `forward` of its own.*right after"),
        (lambda model: model.proj_out.to("meta"), "proj_out is on the meta device"),
        (lambda model: setattr(model.proj_out.weight, "quant_type", gguf.GGMLQuantizationType.Q8_1), "Q8_1, which"),
    ]:
        spoil(model := load().transformer)
        with pytest.raises(qgen.Error, match=cause):
            pack_gguf_layers(model)
        assert not packed_in(model)
