"""`device_map`. The meta device and the CPU stand for further GPUs."""

import pytest
import torch

import qgen
from qgen.models import placement
from qgen.models.architectures import architecture_of
from qgen.models.loading import build_model
from qgen.torch import load_model

pytest.importorskip("accelerate")

IDS = torch.arange(3, 300, 23)[None]
each_kind = pytest.mark.parametrize("case", ["gemma4", "gpt_oss", "qwen3_5", "deepseek_v3"])


def places(module):
    return {tensor.device.type for tensor in (*module.parameters(), *module.buffers())}


@each_kind
def test_each_piece_is_loaded_onto_its_device_and_fetches_its_inputs(case, converted):
    later = ["model.norm", "lm_head", *(f"model.layers.{n}" for n in range(1, 4 if case == "gemma4" else 2))]
    model = load_model(converted(case, "Q8_0"), device_map={"": "cpu"} | dict.fromkeys(later, "meta"))
    first, *others = model.model.layers
    assert places(first) == {"cpu"} and all(places(layer) == {"meta"} for layer in others)
    assert places(model.lm_head) == {"cpu" if case == "gemma4" else "meta"}  # its output layer is tied
    assert model.hf_device_map["model.layers.1"] == "meta"
    result = model.model(IDS, use_cache=False).last_hidden_state
    assert result.is_meta and result.shape == (*IDS.shape, 64)


def test_one_device_needs_no_hooks(converted):
    model = load_model(converted("phi3"), device_map="cpu")
    assert not any(hasattr(module, "_hf_hook") for module in model.modules())
    assert torch.equal(model(IDS).logits, load_model(converted("phi3"), "cpu")(IDS).logits)


def test_auto_goes_by_the_packed_sizes_and_cuts_no_layer(converted, monkeypatch):
    file = qgen.read_gguf(converted("gemma3", "Q8_0"))
    sized, family = build_model(file, "meta", "bfloat16", packed=True), architecture_of(file)
    size = sum(tensor.packed.nbytes for tensor in file.values())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("accelerate.utils.modeling.get_max_memory", dict)
    monkeypatch.setattr("accelerate.utils.get_max_memory", dict)
    found = placement.balanced_map(sized, family, {0: 0.8 * size, 1: 0.8 * size, "cpu": 9 * size})
    devices = placement.devices_of(build_model(file, "meta", None, packed=False), family, found)
    layers = [devices[f"model.layers.{number}"] for number in range(6)]
    assert layers == sorted(layers) and 2 <= sum(layers) <= 4
    assert devices["lm_head"] == devices["model.embed_tokens"] == 0
    with pytest.raises(qgen.Error, match="does not fit on the GPUs"):
        placement.balanced_map(sized, family, {0: 0.4 * size, 1: 0.4 * size, "cpu": 9 * size})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device_map": {"model": "cpu"}}, "no device for lm_head"),
        ({"device_map": {"": "cpu", "model.layers.0.mlp": "meta"}}, "'model.layers.0.mlp' in device_map"),
        ({"device_map": {"": "cpu", "model.layer.0": "meta"}}, "'model.layer.0' in device_map"),
        ({"device_map": {"": "disk"}}, "unknown device 'disk'"),
        ({"device_map": "cpu", "device": "meta"}, "either a device or a device_map"),
        ({"device": "cpu", "max_memory": {0: "1GiB"}}, "max_memory needs"),
        ({"device_map": "auto", "max_memory": {"cpu": "1GiB"}}, "no CUDA GPU|room on a GPU"),
    ],
)
def test_a_bad_map_is_refused(options, cause, converted):
    with pytest.raises(qgen.Error, match=cause):
        load_model(converted("phi3"), **options)


@pytest.mark.gpu
@each_kind
def test_a_model_spans_a_gpu_and_the_cpu(case, converted):
    path = converted(case, "Q8_0")
    whole = load_model(path, dtype="float32", device_map="auto" if torch.cuda.device_count() == 1 else 0)
    assert places(whole) == {"cuda"} and not hasattr(whole, "hf_device_map")
    spread = load_model(path, dtype="float32", device_map={"": 0, "model.embed_tokens": "cpu", "model.layers.1": "cpu"})
    assert (spread(IDS.cuda()).logits.cpu() - whole(IDS.cuda()).logits.cpu()).abs().median() < 0.03
    assert spread.generate(IDS.cuda(), max_new_tokens=4, min_new_tokens=4).shape[1] == IDS.shape[1] + 4
