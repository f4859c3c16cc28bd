"""Files that llama.cpp's own converter wrote give the logits of the models that they came from."""

import pytest
import torch
from families import CASES, original
from models import assert_agrees_with_llama_cpp, changed_model

import qgen
from qgen.models.loading import build_model
from qgen.torch import Experts, Packed, load_model, unpack_model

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
def test_a_quantized_copy_stays_packed_and_unpacks(case, converted, place):
    file = qgen.read_gguf(converted(case, "Q8_0"))
    model, decoded = build_model(file, place, "float32", packed=True), build_model(file, "cpu", None, packed=False)
    layers = tuple(f"blk.{layer}." for layer in range(model.config.num_hidden_layers))
    used = [tensor for name, tensor in file.items() if name.startswith(layers) or not name.startswith("blk.")]
    quantized = sum(tensor.unscaled.packed.nbytes for tensor in used if tensor.format)
    assert sum(part.packed().nbytes for part in model.modules() if isinstance(part, Packed)) == quantized
    assert any(isinstance(part, Experts) for part in model.modules()) == any("_exps" in name for name in file)
    assert (logits(model) - logits(decoded)).abs().median() < (1e-5 if place == "cpu" else 0.03)
    assert_same_logits(unpack_model(model).cpu(), decoded)
    assert [type(part) for part in model.modules() if type(part).__name__.endswith(("Embedding", "Experts"))] == [
        type(part) for part in decoded.modules() if type(part).__name__.endswith(("Embedding", "Experts"))
    ]
