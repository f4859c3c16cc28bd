from functools import cache

import gguf
import numpy as np
import pytest
import torch
import transformers
from models import english, real_model, tiny_model, write_model

import qgen
from qgen.cli import main
from qgen.gguf.imatrix import read_imatrix
from qgen.models.loading import build_model
from qgen.torch import Linear, load_model, load_tokenizer, quantize_model

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
STRETCH = {"rope_theta": 5e3, "original_max_position_embeddings": 24}
TINY = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3, tied": ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3 | STRETCH}),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": None}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | STRETCH}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen2_moe": ("qwen2_moe", {}),
    "qwen3_moe": ("qwen3_moe", {"head_dim": 32}),
    **{arch: (arch, {}) for arch in ("gpt2", "mixtral", "ministral3", "smollm3", "granite")},
}
IDS = torch.arange(3, 300, 11)[None]


def divergence(model, reference, ids=IDS):
    with torch.no_grad():
        logs, exact = (m(ids.to(m.device)).logits.cpu().float().log_softmax(-1) for m in (model, reference))
    return float((exact.exp() * (exact - logs)).sum(-1).mean())


def quantized(folder, *options):
    assert main(["quantize", str(folder / "f32.gguf"), str(folder / "q.gguf"), "--threads", "1", *options]) == 0
    return folder / "q.gguf"


@pytest.mark.parametrize(("arch", "changes"), TINY.values(), ids=TINY)
def test_each_architecture(arch, changes, tmp_path, place):
    original = tiny_model(tmp_path / "f32.gguf", arch, **changes)
    assert divergence(load_model(tmp_path / "f32.gguf", place, torch.float32), original) < 1e-6
    path = quantized(tmp_path, "--format", "Q8_0", "--tensor", "blk.1.ffn_up*=Q6_K", "--tensor", "token_embd=Q6_K")
    model = load_model(path, place, torch.float32)
    assert divergence(model, original) < 0.02
    assert divergence(model, build_model(qgen.read_gguf(path), "cpu", None, packed=False)) < 2e-3
    assert max(parameter.numel() for parameter in model.parameters()) <= 96 * 256  # the positions of GPT-2
    assert model.generate(IDS.to(place), max_new_tokens=3, min_new_tokens=3).shape == (1, IDS.shape[1] + 3)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_real_model_agrees_with_transformers_own_loader(name, monkeypatch):
    for slow in ("GGUFReader", "get_tensor_name_map"):  # transformers calls each again and again
        monkeypatch.setattr(gguf, slow, cache(getattr(gguf, slow)))
    path = real_model(name, "Q4_K_M")
    reference = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    ids = load_tokenizer(path)(english(300), return_tensors="pt").input_ids
    assert divergence(load_model(path, "cpu"), reference, ids) < 2e-3


def test_lora_trains_through_peft(tmp_path, place):
    peft = pytest.importorskip("peft")
    tiny_model(tmp_path / "f32.gguf", "llama", tie_word_embeddings=True)
    base = load_model(quantized(tmp_path, "--format", "Q4_0"), place)
    model, ids = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "up_proj"])), IDS.to(place)
    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2), []
    for _ in range(6):
        optimizer.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora_B" in name)
    assert isinstance(base.model.layers[0].mlp.up_proj.base_layer, Linear)


@pytest.mark.gpu
def test_gpu_memory_is_little_more_than_the_files(tmp_path):
    tiny_model(tmp_path / "f32.gguf", "llama", tie_word_embeddings=True, hidden_size=1024, vocab_size=304)
    path = quantized(tmp_path, "--format", "Q4_K")
    size, before = sum(t.packed.nbytes for t in qgen.read_gguf(path).values()), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model = load_model(path)
    assert model.dtype == torch.bfloat16
    assert torch.cuda.max_memory_allocated() - before < 1.1 * size


def test_what_cannot_be_loaded_is_refused_by_name(tmp_path):
    write_model(tmp_path / "m.gguf", {"a": np.zeros(3, np.float32)}, "mamba")
    with pytest.raises(qgen.Error, match="architecture 'mamba'; qgen loads llama"):
        load_model(tmp_path / "m.gguf", "cpu")
    tiny_model(tmp_path / "m.gguf", "llama")
    data = (tmp_path / "m.gguf").read_bytes()
    for old, new, cause in [
        (b"blk.1.ffn_norm", b"blk.1.ffn_xxxx", "no tensor called 'blk.1.ffn_norm.weight'"),
        (b"block_count\4\0\0\0\2", b"block_count\4\0\0\0\1", "has blk.1.attn_k.weight, for which"),
        (b"feed_forward_length\4\0\0\0\0\2", b"feed_forward_length\4\0\0\0\0\1", r"shape \[512, 256\]"),
    ]:
        (tmp_path / "bad.gguf").write_bytes(data.replace(old, new))
        with pytest.raises(qgen.Error, match=cause):
            load_model(tmp_path / "bad.gguf", "cpu")


def test_a_dtype_can_be_named_and_bad_arguments_are_refused(tmp_path):
    tiny_model(path := tmp_path / "m.gguf", "gpt2", num_hidden_layers=1)
    assert load_model(path, "cpu", "bfloat16").dtype == torch.bfloat16
    for device, dtype, cause in [("auto", None, "device 'auto'"), ("cpu", "auto", "auto"), ("cpu", torch.int8, "int8")]:
        with pytest.raises(qgen.Error, match=cause):
            load_model(path, device, dtype)


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_the_attention_can_be_chosen(arch, tmp_path):
    original, ids = tiny_model(path := tmp_path / "m.gguf", arch, num_hidden_layers=1), torch.tensor([[5, 6, 7]])
    output = qgen.torch.load_model(path, "cpu", attn_implementation="eager")(ids, output_attentions=True)
    assert output.attentions[0].shape == (1, 4, 3, 3)  # the default gives none
    torch.testing.assert_close(output.logits, original(ids).logits, atol=1e-4, rtol=0)
    with pytest.raises(qgen.Error, match="the attention 'quick' cannot be used"):
        qgen.torch.load_model(path, "cpu", attn_implementation="quick")


def test_no_checkpoint_is_written_that_would_load_as_random_weights(tmp_path):
    original = tiny_model(tmp_path / "f32.gguf", "llama", num_hidden_layers=1)
    path = quantized(tmp_path, "--format", "Q8_0")
    for model in (load_model(path, "cpu"), quantize_model(original, "Q8_0"), original.model):
        with pytest.raises(qgen.Error, match="could not read packed layers back"):
            model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_a_saved_adapter_fits_the_model_loaded_again(tmp_path):
    peft = pytest.importorskip("peft")
    tiny_model(tmp_path / "f32.gguf", "llama", num_hidden_layers=1, tie_word_embeddings=True)
    path, settings = quantized(tmp_path, "--format", "Q8_0"), {"target_modules": ["up_proj"]}
    model = peft.get_peft_model(load_model(path, "cpu"), peft.LoraConfig(**settings, init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    assert divergence(load_model(path, "cpu"), model) > 1e-3
    assert divergence(peft.PeftModel.from_pretrained(load_model(path, "cpu"), tmp_path / "adapter"), model) == 0


def test_run_streams_text_and_reports_its_speed(tmp_path, capsys, place):
    original = tiny_model(tmp_path / "f32.gguf", "qwen3", head_dim=32)
    tokenizer = load_tokenizer(tmp_path / "f32.gguf")
    prompt = tokenizer("the thing", return_tensors="pt").input_ids
    first = tokenizer.decode(original.generate(prompt, max_new_tokens=1)[0, -1:], skip_special_tokens=True)
    assert main(["run", str(tmp_path / "f32.gguf"), "the thing", "--max-tokens", "5", "--device", place]) == 0
    printed = capsys.readouterr()
    assert printed.out.startswith(first) and len(printed.out) > 4
    assert "5 written, at" in printed.err


@pytest.mark.parametrize("arch", ["gpt2", "qwen3_moe"])
def test_compare_scores_a_text_and_gathers_its_importance(arch, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model(tmp_path / "m.gguf", arch)
    (tmp_path / "text.txt").write_text(english(400))
    options = ["--nearby", "0", "--text", "text.txt", "--save-imatrix", "i.gguf"]
    assert main(["compare", "m.gguf", "Q4_0", "Q8_0", *options]) == 0
    rows = {
        words[1]: [*map(float, words[2:])]
        for line in capsys.readouterr().out.splitlines()
        if (words := line.split())[:1] == ["*"]
    }
    assert 4.5 < rows["Q4_0"][0] < rows["Q8_0"][0] - 3
    assert 0 < 10 * rows["Q8_0"][3] < rows["Q4_0"][3] < 0.5
    imatrix, model = read_imatrix(tmp_path / "i.gguf"), qgen.read_gguf("m.gguf")
    assert all(
        imatrix[name].size == np.prod(t.shape) // t.shape[-2]
        for name, t in model.items()
        if "ffn_down" in name and "weight" in name
    )
