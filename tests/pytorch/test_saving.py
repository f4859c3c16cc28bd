"""save_pretrained on a model from a GGUF file that is not quantized."""

import numpy as np
import pytest
import torch
import transformers
from models import changed_model, tiny_model

import qgen
from qgen.torch import load_model


@pytest.fixture(scope="module")
def qwen2(tmp_path_factory):
    tiny_model(path := tmp_path_factory.mktemp("qwen2") / "m.gguf", "qwen2", num_hidden_layers=1)
    return path


@pytest.mark.parametrize(
    ("keys", "tensor", "lost"),
    [
        ({"qwen2.rope.scaling.attn_factor": 1.3}, None, "the file's rope.scaling.attn_factor"),
        ({}, "rope_freqs.weight", "the file's rope_freqs"),
        ({}, "output.bias", "lm_head.bias"),
        ({}, "blk.0.attn_output.bias", "model.layers.0.self_attn.o_proj.bias"),
    ],
)
def test_what_from_pretrained_would_lose_is_refused(keys, tensor, lost, qwen2, tmp_path):
    config = load_model(qwen2, "cpu").config
    length = {"rope_freqs.weight": config.head_dim // 2, "output.bias": config.vocab_size}.get(
        tensor, config.hidden_size
    )
    added = {tensor: np.full(length, 2, np.float32)} if tensor else {}
    model = load_model(changed_model(qwen2, keys, lambda tensors: tensors.update(added)), "cpu")
    with pytest.raises(qgen.Error, match=f"would lose {lost}"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_llama_3_is_saved_with_the_settings_behind_its_factors(tmp_path):
    settings = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 8192}
    settings |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 1 << 17}
    tiny_model(path := tmp_path / "m.gguf", "llama", rope_parameters=dict(settings), **sizes)
    load_model(path, "cpu").save_pretrained(tmp_path / "saved")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "saved").rope_parameters == settings


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_is_no_reason_to_refuse(dtype, qwen2, tmp_path):
    load_model(qwen2, "cpu").to(dtype).save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").exists()
