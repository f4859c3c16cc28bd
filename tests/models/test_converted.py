"""Files that llama.cpp's own converter wrote give the logits of the models that they came from."""

import numpy as np
import pytest
import torch
from families import CASES, original
from models import assert_agrees_with_llama_cpp, changed_model
from transformers import AutoModelForCausalLM

import qgen
from qgen.models.configuration import config_of
from qgen.models.launches import Products, launches_of
from qgen.models.loading import build_model
from qgen.models.vocabulary import Vocabulary
from qgen.runtime.arrays import Layout
from qgen.runtime.cuda.gpus import typical_gpu
from qgen.runtime.signatures import Signature
from qgen.torch import Experts, Packed, load_model, unpack_model
from qgen.torch.operators.products import Product

IDS = torch.arange(3, 300, 7)[None]


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(ids.to(model.device)).logits.cpu()


def assert_same_logits(model, reference, bar=2e-4):
    torch.testing.assert_close(logits(model), logits(reference), atol=bar, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_the_logits_are_the_originals(case, converted):
    expected, loaded = original(case), load_model(converted(case), "cpu")
    assert type(loaded) is type(expected)
    assert not any(tensor.is_meta for tensor in (*loaded.parameters(), *loaded.buffers()))
    assert_same_logits(loaded, expected)


# Where llama.cpp departs from the original model, qgen follows the original. These keys take the difference away,
# or say again what the llama.cpp that runs here is too old to read.
_AS_LLAMA_CPP_HAS_IT = {
    "phi3": {"phi3.attention.sliding_window": 0, "general.name": "tiny"},  # the name would need its real tokens
    "qwen3_5": {"qwen35.full_attention_interval": 2},
    "qwen3_5_moe": {"qwen35moe.full_attention_interval": 2},
    "gpt_oss": {"gpt-oss.rope.scaling.yarn_truncate": True},
    "deepseek_v2": {"deepseek2.expert_group_count": 1, "deepseek2.attention.q_lora_rank": 0},
}


@pytest.mark.parametrize("case", CASES)
def test_the_logits_are_llama_cpps(case, converted, tmp_path):
    def edit(tensors):
        """The llama.cpp that runs here is older than the converter, and does not know all that it fuses."""
        for fused, (first, second, rows) in {
            "attn_qkv_gate": ("attn_qkv", "attn_gate", 160),
            "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", 6),
        }.items():
            if (both := tensors.pop(f"blk.0.{fused}.weight", None)) is not None:
                tensors[f"blk.0.{first}.weight"], tensors[f"blk.0.{second}.weight"] = both[:rows], both[rows:]

    path = changed_model(converted(case), _AS_LLAMA_CPP_HAS_IT.get(case), edit, tmp_path)
    assert_agrees_with_llama_cpp(path, tmp_path)


@pytest.mark.parametrize("case", CASES)
def test_a_quantized_copy_stays_packed_and_unpacks(case, converted, place, tmp_path):
    file = qgen.read_gguf(converted(case, "Q8_0"))
    model, decoded = build_model(file, place, "float32", packed=True), build_model(file, "cpu", None, packed=False)
    layers = tuple(f"blk.{layer}." for layer in range(model.config.num_hidden_layers))
    used = [tensor for name, tensor in file.items() if name.startswith(layers) or not name.startswith("blk.")]
    quantized = sum(tensor.unscaled.packed.nbytes for tensor in used if tensor.format)
    assert sum(part.packed().nbytes for part in model.modules() if isinstance(part, Packed)) == quantized
    assert any(isinstance(part, Experts) for part in model.modules()) == any("_exps" in name for name in file)
    assert (logits(model) - logits(decoded)).abs().median() < (1e-5 if place == "cpu" else 0.03)
    assert_same_logits(unpack_model(model).cpu(), decoded)
    model.save_pretrained(tmp_path)
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path), decoded)


@pytest.mark.parametrize("case", CASES)
def test_qgen_runs_a_quantized_copy_and_knows_its_products(case, converted, run, monkeypatch):
    path, called = converted(case, "Q8_0"), set()
    assert "3 written" in run("run", path, "the thing", "--device", "cpu", "--max-tokens", 3)
    if not isinstance(launches := launches_of(qgen.read_gguf(path), typical_gpu("sm_80")), Products):
        return

    def record(product, out):
        out = product.x.new_empty(product.checked_shape()) if out is None else out
        tensors = {name: getattr(product, name) for name in ("x", "ids", "bias", "gate_bias", "mix")} | {"y": out}
        present = [(name, x.shape, str(x.dtype).removeprefix("torch.")) for name, x in tensors.items() if x is not None]
        layouts = [(name, Layout.contiguous(shape, dtype)) for name, shape, dtype in present]
        matrix, activation = product.matrices[0], None if product.gate is None else product.activation
        problem, _ = Signature(((None, tuple(matrix.shape)),), tuple(layouts), activation).checked()
        called.add(problem._replace(tokens=problem.top_k))
        return out.zero_()

    monkeypatch.setattr(Product, "run", record)
    logits(load_model(path, "cpu", dtype="bfloat16"))
    assert called <= {problem._replace(format=None) for problem in launches.problems}


# ---- Keys that only real files have


def config_with(path, folder, keys, edit=lambda tensors: None):
    """The configuration of a copy with these keys after the architecture's name."""
    name = qgen.read_gguf(path).metadata["general.architecture"]
    file = qgen.read_gguf(changed_model(path, {f"{name}.{key}": value for key, value in keys.items()}, edit, folder))
    return config_of(file, Vocabulary(file))


@pytest.mark.parametrize(("case", "layers", "divisor"), [("gemma2", 46, 16), ("gemma3", 62, 16), ("gemma3", 48, 32)])
def test_gemmas_27b_models_have_a_score_scale_of_their_own(case, layers, divisor, converted, tmp_path):
    def edit(tensors):
        tensors |= {f"blk.{layer}.filler": np.zeros(1, np.float32) for layer in range(layers)}

    assert config_with(converted(case), tmp_path, {"block_count": layers}, edit).query_pre_attn_scalar == divisor


def join_keys_and_values(tensors):
    """Undoes the converter's split, which DeepSeek's earlier files do not have."""
    for layer in ("blk.0", "blk.1"):
        stacks = tensors.pop(f"{layer}.attn_k_b.weight").swapaxes(1, 2), tensors.pop(f"{layer}.attn_v_b.weight")
        tensors[f"{layer}.attn_kv_b.weight"] = np.concatenate(stacks, axis=1).reshape(-1, 64)


def fuse_attention(tensors):
    """Qwen3.5's q has twice the rows of its heads."""
    tensors["blk.1.attn_qkv.weight"] = np.vstack([tensors.pop(f"blk.1.attn_{part}.weight") for part in "qkv"])


_UNSPLIT = {"attention.key_length_mla": None, "attention.value_length_mla": None, "attention.head_count_kv": 4}


@pytest.mark.parametrize(
    ("case", "keys", "edit"),
    [
        ("gpt_oss", {"rope.scaling.yarn_truncate": None}, None),
        ("deepseek_v2", _UNSPLIT | {"attention.key_length": 40, "attention.value_length": 64}, join_keys_and_values),
        ("deepseek_v3", {"expert_gating_func": None}, None),
        ("qwen3_5", {"attention.recurrent_layers": None, "full_attention_interval": 2}, fuse_attention),
        ("gemma4", {}, lambda tensors: tensors.update({"blk.3.attn_k.weight": tensors["blk.1.attn_k.weight"]})),
    ],
)
def test_files_of_other_converters_give_the_same_logits(case, keys, edit, converted, tmp_path):
    name = qgen.read_gguf(converted(case)).metadata["general.architecture"]
    keys = {f"{name}.{key}": value for key, value in keys.items()}
    path = changed_model(converted(case), keys, edit or (lambda tensors: None), tmp_path)
    assert_same_logits(load_model(path, "cpu"), original(case))


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("gemma2", "rope.freq_base_swa", 500.0),
        ("gemma3", "rope.scaling.attn_factor", 1.2),
        ("gemma3", "attention.sliding_window_pattern", [True, False]),
        ("gemma4", "attention.sliding_window_pattern", [True, False, False, True]),
        ("gemma4", "attention.shared_kv_layers", 1),
        ("gemma4", "feed_forward_length", [96, 96, 96, 192]),
        ("gemma4", "attention.head_count_kv", [2, 2, 1, 2]),
        ("phi3", "rope.scaling.factor", 2.0),
        ("phi3", "rope.dimension_count", 18),
        ("qwen3_5", "ssm.group_count", 4),
        ("qwen3_5", "nextn_predict_layers", 3),
        ("deepseek_v2", "expert_weights_norm", True),
        ("deepseek_v2", "expert_gating_func", 3),
        ("deepseek_v3", "attention.temperature_scale", 0.1),
        ("deepseek_v3", "expert_group_count", 3),
        ("glm4", "rope.dimension_sections", [2, 3, 3, 0]),
        ("glm4_moe", "expert_gating_func", 1),
    ],
)
def test_what_is_not_supported_is_refused_by_its_key(case, key, value, converted, tmp_path):
    with pytest.raises(qgen.Error, match=rf"has \S+\.{key} = "):
        config_with(converted(case), tmp_path, {key: value})


def test_gpt_oss_as_it_is_published_has_only_its_experts_packed(converted, run):
    run(
        "quantize", converted("gpt_oss"), "q.gguf", "--format", "F16", "--tensor", "*_exps.weight=MXFP4", "--threads", 1
    )
    model, file = load_model("q.gguf", "cpu"), qgen.read_gguf("q.gguf")
    assert [part.format.name for part in model.modules() if isinstance(part, Packed)] == ["MXFP4"] * 6
    assert_same_logits(model, build_model(file, "cpu", None, packed=False))


def test_routers_that_transformers_keeps_in_float32_stay_so(converted):
    model = load_model(converted("deepseek_v3", "Q8_0"), "cpu", "bfloat16")
    router = model.model.layers[1].mlp.gate
    assert (model.dtype, router.weight.dtype, router.e_score_correction_bias.dtype) == (
        torch.bfloat16,
        torch.float32,
        torch.float32,
    )
    assert logits(model).isfinite().all()
