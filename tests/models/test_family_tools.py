"""Calibration, adapters and conversations, on the families whose files differ most from transformers' models."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from families import original
from models import changed_model, english, llama_cpp_source, write_keys

import qgen
from qgen.calibration import sensitivity
from qgen.calibration.hollow import HollowModel
from qgen.calibration.replay import Replay
from qgen.convert.mixes import weight_matrices
from qgen.models.conversation import Answer, Transcript, Writer
from qgen.models.loading import build_model
from qgen.models.lora import add_lora, open_lora
from qgen.torch import load_model, load_tokenizer, quantize_model
from qgen.torch.evaluation import importance_sums

IDS = torch.arange(3, 300, 11)[None]
each_quirk = pytest.mark.parametrize("case", ["gemma4_moe", "gemma3", "phi4_mini", "gpt_oss", "qwen3_5", "deepseek_v3"])


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(ids).logits


def assert_same_logits(model, reference):
    torch.testing.assert_close(logits(model), logits(reference), atol=5e-4, rtol=0)


# ---- Calibration


@each_quirk
def test_a_layer_at_a_time_gives_the_originals_logits_and_every_matrix_a_sensitivity(case, converted):
    hollow = HollowModel(file := qgen.read_gguf(converted(case)), "cpu")
    replay = Replay(hollow.model, hollow.chain, hollow.subject(IDS, at_once=1).batches)
    for link in hollow.chain:
        with hollow.loaded(link):
            replay.finish_link()
    with hollow.loaded(None):
        torch.testing.assert_close(replay.output(0).logits, logits(original(case)), atol=5e-4, rtol=0)
    found = sensitivity.survey(hollow, IDS, nullcontext).sensitivities
    assert all(found[tensor.name].rows.shape == tensor.shape[:-1] for tensor in weight_matrices(file))


@pytest.mark.parametrize("case", ["gemma2", "gpt_oss", "qwen3_5", "deepseek_v2"])
def test_a_text_lowers_the_error_of_qgen_quantize(case, converted, run, tmp_path):
    (tmp_path / "text.txt").write_text(english(1500))
    ids = load_tokenizer(converted(case))(english(1500), return_tensors="pt").input_ids[:, :960].reshape(10, -1)
    errors, exact = [], logits(original(case), ids).log_softmax(-1)
    for options in ([], ["--text", "text.txt"]):
        run("quantize", converted(case), "q.gguf", "--format", "Q4_0", "--threads", 1, "--force", *options)
        errors.append((exact.exp() * (exact - logits(load_model("q.gguf", "cpu"), ids).log_softmax(-1))).sum())
    assert errors[1] < 0.7 * errors[0]


def test_layers_that_share_keys_cannot_be_run_one_at_a_time(converted):
    with pytest.raises(qgen.Error, match="cannot be run a layer at a time"):
        HollowModel(qgen.read_gguf(converted("gemma4")), "cpu")


@each_quirk
def test_the_importance_is_gathered_for_the_files_own_columns(case, converted):
    file = qgen.read_gguf(converted(case))
    sums = importance_sums(build_model(file, "cpu", None, packed=False), file, IDS)
    wanted = [t.name for t in weight_matrices(file) if t.name.startswith("blk.0.") and not t.name.endswith("_b.weight")]
    assert all(sums[name][0].shape[-1] == file[name].shape[-1] for name in wanted)
    if case == "qwen3_5":
        inputs, model = [], original(case)
        model.model.layers[0].linear_attn.out_proj.register_forward_pre_hook(lambda _, given: inputs.extend(given))
        model(IDS)
        tiled = inputs[0][0].square().sum(dim=0).reshape(2, 3, 16).transpose(0, 1).ravel()
        np.testing.assert_allclose(sums["blk.0.ssm_out.weight"][0][0], tiled, rtol=1e-3)


# ---- Adapters


@each_quirk
@pytest.mark.parametrize("packed", [True, False], ids=["packed", "dense"])
def test_a_gguf_adapter_changes_each_tensor_by_its_product(case, packed, converted, tmp_path):
    """llama.cpp multiplies some of DeepSeek's attention without adapters, so those tensors get none."""
    file, rng, factors = qgen.read_gguf(converted(case, "Q8_0")), np.random.default_rng(0), {}
    merged = {name: tensor.unscaled.dequantize() for name, tensor in file.items()}
    changed = [t.name for t in weight_matrices(file) if t.name.startswith(("blk.0.", "blk.1."))]
    for name in [name for name in changed if not name.endswith(("_b.weight", "attn_qkv_gate.weight"))]:
        *stack, rows, columns = merged[name].shape
        a, b = (0.1 * rng.standard_normal((*stack, *size), np.float32) for size in ((2, columns), (rows, 2)))
        merged[name] += b @ a
        factors |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
    factors["blk.0.attn_norm.weight"] = merged["blk.0.attn_norm.weight"] = 2 * merged["blk.0.attn_norm.weight"]
    if case == "gemma3":  # an untied output layer, so that only the scaled embedding changes
        merged["output.weight"] = merged["token_embd.weight"].copy()
        a, b = (0.1 * rng.standard_normal(size, np.float32) for size in ((300, 2), (64, 2)))
        merged["token_embd.weight"] += a @ b.T
        factors |= {"token_embd.weight.lora_a": a, "token_embd.weight.lora_b": b}
    expected = load_model(write_keys(tmp_path / "merged.gguf", file.metadata, merged), "cpu")
    model = load_model(
        converted(case, "Q8_0") if packed else changed_model(converted(case, "Q8_0"), folder=tmp_path), "cpu"
    )
    keys = {"general.type": "adapter", "adapter.type": "lora"}
    add_lora(model, open_lora(write_keys(tmp_path / "a.gguf", keys, factors, file.metadata["general.architecture"])))
    assert_same_logits(model, expected)


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("gpt_oss", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("qwen3_5", {"target_modules": ["out_proj", "in_proj_qkv"], "use_dora": True}),
        ("deepseek_v3", {"target_modules": ["kv_b_proj"], "use_dora": True}),
        ("gemma3", {"target_modules": ["embed_tokens", "up_proj"]}),
    ],
)
def test_a_peft_adapter_of_the_dense_model_fits_the_packed_one_and_merges(case, settings, converted, tmp_path):
    peft, path = pytest.importorskip("peft"), converted(case, "Q8_0")
    dense = load_model(changed_model(path, folder=tmp_path), "cpu")
    dense = peft.get_peft_model(dense, peft.LoraConfig(**settings, r=2, init_lora_weights=False)).eval()
    dense.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    model = peft.PeftModel.from_pretrained(load_model(path, "cpu"), tmp_path / "adapter")
    assert_same_logits(model, dense)
    if case != "gemma3":  # merging would change its tied output layer too
        assert_same_logits(model.merge_and_unload(), dense)


def test_a_scaled_embedding_keeps_its_scale_when_it_is_resized(converted):
    before = logits(model := load_model(converted("gemma3", "Q8_0"), "cpu"))
    model.resize_token_embeddings(304, mean_resizing=False)
    torch.testing.assert_close(logits(model)[..., :300], before)


@pytest.mark.parametrize("case", ["gemma4", "gpt_oss"])
def test_quantize_model_calibrates(case):
    exact, batch = logits(original(case)), IDS.repeat(4, 1)
    plain, calibrated = (quantize_model(original(case), "Q4_0", calibration=given) for given in (None, [batch]))
    assert (logits(calibrated) - exact).norm() < 0.8 * (logits(plain) - exact).norm()


# ---- Conversations


@pytest.mark.parametrize("case", ["qwen3_5", "gemma4", "phi4_mini"])
def test_a_cache_between_turns_changes_no_answer(case, converted):
    """The second turn goes on from the first, and the third takes some of it back. LongRoPE changes at 24 tokens."""
    model, tokenizer = load_model(converted(case), "cpu"), load_tokenizer(converted(case))
    writer, ids, reads = Writer(model, remembers=True, eos_token_id=None, pad_token_id=0), [*range(10, 22)], []
    for turn, taken_back in enumerate([0, 0, 6, 0, 0]):
        ids = [*ids[: len(ids) - taken_back], 40 + turn, 50, 60]
        answers = [Answer(tokenizer, [], len) for _ in range(2)]
        reads.append(writer.write(ids, 3, answers[0]))
        Writer(model, remembers=False, eos_token_id=None, pad_token_id=0).write(ids, 3, answers[1])
        assert answers[0].ids == answers[1].ids
        ids += answers[0].ids
    assert reads == {"qwen3_5": [15, 4, 21, 4, 4], "gemma4": [15, 4, 3, 4, 4], "phi4_mini": [15, 4, 3, 27, 4]}[case]


@pytest.mark.parametrize(
    "name",
    [
        *("google-gemma-2-2b-it", "google-gemma-4-31B-it", "microsoft-Phi-3.5-mini-instruct", "openai-gpt-oss-120b"),
        *("Qwen3.5-4B", "deepseek-ai-DeepSeek-V3.1", "GLM-4.6"),
    ],
)
def test_the_families_chat_templates_hold_a_conversation(name, converted, tmp_path):
    template = (llama_cpp_source() / "models" / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = load_tokenizer(changed_model(converted("phi3"), {"tokenizer.chat_template": template}, folder=tmp_path))
    transcript, answer = Transcript(tokenizer, None, raw=False), "Blue."
    if "gpt-oss" in name:
        answer = f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>{answer}"
    transcript.add("Which colour?", answer)
    text = tokenizer.decode(transcript.ids_with("Why?"))
    assert text.index("Which colour?") < text.index("Blue.") < text.index("Why?") and "Hm." not in text
