"""LoRA adapters on a GGUF model, against the dense model that PEFT adapted."""

import numpy as np
import pytest
import torch
from models import tiny_model, write_keys

import qgen
from qgen.cli import main
from qgen.models.generation.places import Nowhere, Unfit
from qgen.models.generation.structure import Structure
from qgen.models.loading import build_model
from qgen.models.lora import add_lora, open_lora

IDS = torch.tensor([[5, 17, 250, 9, 33, 120]])
KEYS = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 6.0}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    for name in ("llama", "qwen2_moe", "gpt2"):
        tiny_model(folder / f"{name}-f32.gguf", name, num_hidden_layers=1, hidden_size=64)
        quantize = ["quantize", folder / f"{name}-f32.gguf", folder / f"{name}.gguf", "--format", "Q8_0"]
        assert main([*map(str, quantize)]) == 0
    return folder


def logits(model):
    return model(IDS.to(model.device)).logits.detach().cpu()


@pytest.mark.parametrize("packed", [True, False], ids=["packed", "dense"])
@pytest.mark.parametrize("name", ["llama", "qwen2_moe", "gpt2"])
def test_a_gguf_adapter_changes_each_tensor_by_its_product(name, packed, files, tmp_path, place):
    """llama.cpp adds alpha / rank * b a to a tensor as the file stores it, whatever the order of its rows."""
    file, rng, factors = qgen.read_gguf(files / f"{name}.gguf"), np.random.default_rng(0), {}
    merged = {name: tensor.dequantize() for name, tensor in file.items()}
    for key, weights in merged.items():
        if key.endswith("attn_norm.weight"):
            factors[key] = merged[key] = weights[::-1].copy()
        elif weights.ndim > 1 and not (name == "gpt2" and key.startswith("token")):  # its output layer is tied
            *stack, rows, columns = weights.shape
            a, b = (0.1 * rng.standard_normal((*stack, *size), np.float32) for size in ((3, columns), (rows, 3)))
            weights += 2 * b @ a
            factors[f"{key}.lora_a"], factors[f"{key}.lora_b"] = (b, a.T.copy()) if "_embd" in key else (a, b)
    expected = qgen.torch.load_model(write_keys(tmp_path / "merged.gguf", file.metadata, merged), "cpu")
    model = build_model(file, place, "float32", packed=packed)
    add_lora(model, open_lora(write_keys(tmp_path / "a.gguf", KEYS, factors, file.metadata["general.architecture"])))
    torch.testing.assert_close(logits(model), logits(expected), atol=1e-4 if place == "cpu" else 0.15, rtol=0)
    assert model.generate(IDS.to(place), max_new_tokens=4).shape == (1, 10)


def test_the_fused_step_does_not_overlook_adapted_experts(files, tmp_path):
    model, stem = qgen.torch.load_model(files / "qwen2_moe.gguf", "cpu"), "blk.0.ffn_up_exps.weight"
    factors = {f"{stem}.lora_a": np.ones((4, 2, 64), np.float32), f"{stem}.lora_b": np.ones((4, 96, 2), np.float32)}
    add_lora(model, open_lora(write_keys(tmp_path / "a.gguf", KEYS, factors, "qwen2moe")))
    with pytest.raises(Unfit, match="LoraExperts"):
        Structure(model, Nowhere())


def test_a_peft_folder(files, tmp_path, run):
    peft, path = pytest.importorskip("peft"), files / "llama.gguf"
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
    adapted = peft.get_peft_model(build_model(qgen.read_gguf(path), "cpu", None, packed=False), config).eval()
    adapted.save_pretrained(tmp_path / "a")
    model = qgen.torch.load_model(path, "cpu")
    add_lora(model, open_lora(tmp_path / "a/adapter_model.safetensors"))
    torch.testing.assert_close(logits(model), logits(adapted), atol=1e-4, rtol=0)
    words = ("the", "--device", "cpu", "--max-tokens", 5)
    assert run("run", path, *words, "--lora", "a").split(" tokens")[0] != run("run", path, *words).split(" tokens")[0]
    assert "only one of the adapter and the model" in run(
        "run", files / "qwen2_moe.gguf", *words, "--lora", "a", status=1
    )
    assert "is no PEFT adapter" in run("run", path, *words, "--lora", ".", status=1)
    assert "is no LoRA adapter" in run("run", path, *words, "--lora", path, status=1)


@pytest.mark.parametrize(
    ("arch", "shapes", "cause"),
    [
        ("qwen2", {}, "for the architecture 'qwen2'"),
        ("llama", {"blk.1.attn_q.weight.lora_a": (2, 64)}, "no place for its blk.1.attn_q.weight"),
        ("llama", {"blk.0.attn_q.weight.lora_a": (2, 64)}, "no tensor called"),
        ("llama", {"blk.0.attn_q.weight.lora_b": (32, 2)}, r"\[32, 2\], not \[64, 2\]"),
    ],
)
def test_an_adapter_of_another_model_is_refused(arch, shapes, cause, files, tmp_path):
    path = write_keys(
        tmp_path / "a.gguf", KEYS, {name: np.ones(shape, np.float32) for name, shape in shapes.items()}, arch
    )
    with pytest.raises(qgen.Error, match=cause):
        add_lora(qgen.torch.load_model(files / "llama.gguf", "cpu"), open_lora(path))
