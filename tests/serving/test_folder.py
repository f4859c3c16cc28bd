"""The folder from which vLLM reads a file's configuration and tokenizer. These need no vLLM."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from models import changed_model, tiny_model
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

import qgen
from qgen.torch import load_tokenizer
from qgen.vllm.folder import point_at_folder

LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("QGEN_CACHE_DIR", str(tmp_path / "cache"))
    tiny_model(tmp_path / "m.gguf", "llama", hidden_size=64, intermediate_size=64)
    return tmp_path / "m.gguf"


def pointed(path, release=(0, 36), **given):
    unset = dict.fromkeys(["enable_lora", "hf_config_path", "tokenizer", "skip_tokenizer_init", "served_model_name"])
    usual = {"model": str(path), "load_format": "auto", "masked_token_ids": None, "revision": None}
    usual |= {"cpu_offload_gb": 0, "offload_group_size": 0}
    arguments = SimpleNamespace(**unset | usual | given)
    point_at_folder(arguments, release)
    return arguments


def test_the_model_keeps_its_name_and_a_given_tokenizer(path):
    arguments = pointed(path)
    point_at_folder(again := SimpleNamespace(**vars(arguments)), (0, 36))
    assert again == arguments
    assert (arguments.served_model_name, arguments.tokenizer) == (str(path), arguments.model)
    arguments = pointed(path, served_model_name=["mine"], tokenizer="another")
    assert (arguments.served_model_name, arguments.tokenizer) == (["mine"], "another")


def test_stop_tokens_and_those_that_are_never_written(path):
    keys = {"tokenizer.ggml.eot_token_id": 7, "tokenizer.ggml.suppress_tokens": [9]}
    arguments = pointed(changed_model(path, keys), masked_token_ids=[5])
    assert GenerationConfig.from_pretrained(arguments.model).eos_token_id == [2, 7]
    assert arguments.masked_token_ids == [5, 9]


def test_other_formats_at_the_same_path_get_another_folder(path, run):
    """vLLM keeps its compiled graphs by the folder's name, and they hold the formats."""
    folders = []
    for name in ("Q8_0", "Q4_0", "Q8_0"):
        run("quantize", path, f"{len(folders)}.gguf", "--format", name)
        folders.append(pointed(shutil.copy(f"{len(folders)}.gguf", "served.gguf")).model)
    assert folders[0] == folders[2] != folders[1]


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "  {% set turns = 1 %}\n", "\n"])
def test_a_chat_and_a_text_get_the_ids_of_load_tokenizer(start, adds_bos, path):
    template = start + "{% for message in messages %}{{ message.content }}</s>{% endfor %}\n"
    path = changed_model(path, {"tokenizer.chat_template": template, "tokenizer.ggml.add_bos_token": adds_bos})
    saved, own = AutoTokenizer.from_pretrained(pointed(path).model), load_tokenizer(path)
    chat = [{"role": "user", "content": "the thing"}]
    assert saved.apply_chat_template(chat).input_ids == own.apply_chat_template(chat).input_ids
    assert saved("in <s>the thing").input_ids == own("in <s>the thing").input_ids


def test_an_ordinary_token_can_start_each_text(path):
    saved = AutoTokenizer.from_pretrained(pointed(changed_model(path, {"tokenizer.ggml.add_bos_token": True})).model)
    assert saved("<s>").input_ids == [1, 30, 85, 32]


@pytest.mark.parametrize(("factor", "head"), [(8.0, 128), (32.0, 64)])
def test_llama_3s_factors_become_their_settings_again(factor, head, path):
    rotation = LLAMA3 | {"factor": factor, "original_max_position_embeddings": 8192}
    tiny_model(path, "llama", rope_parameters=rotation, head_dim=head, max_position_embeddings=131072)
    assert AutoConfig.from_pretrained(pointed(path).model).rope_parameters == rotation


def test_refusals(path):
    factors = {"rope_freqs.weight": np.linspace(1, 8, 8, dtype=np.float32)}
    for keys, edit in (({}, lambda tensors: tensors.update(factors)), ({"llama.rope.scaling.attn_factor": 2.0}, len)):
        with pytest.raises(qgen.Error, match="scales its rotation in a way for which vLLM has no setting"):
            pointed(changed_model(path, keys, edit))
    for given, text in (
        ({"enable_lora": True}, "merge the adapter"),
        ({"hf_config_path": "folder"}, "give hf_overrides"),
        ({"cpu_offload_gb": 2}, "cannot offload"),
        ({"offload_group_size": 4}, "cannot offload"),
        ({"revision": "v2"}, "only the latest revision"),
        ({"load_format": "dummy"}, "cannot use the load format 'dummy'"),
    ):
        with pytest.raises(qgen.Error, match=text):
            pointed(path, **given)
    with pytest.raises(qgen.Error, match="'mamba'"):
        pointed(changed_model(path, {"general.architecture": "mamba"}))


def test_an_older_vllm_gets_yarns_gain_as_a_factor(path):
    """This model damps the usual gain, 1 + 0.1 ln 12, to 1."""
    tiny_model(path, "ministral3", hidden_size=64, intermediate_size=64)
    old, new = (AutoConfig.from_pretrained(pointed(path, release).model) for release in ((0, 26), (0, 36)))
    assert old.rope_parameters == new.rope_parameters | {"attn_factor": pytest.approx(0.80097, rel=1e-5)}


def test_what_an_older_vllm_cannot_run_is_refused(path, converted):
    with pytest.raises(qgen.Error, match=r"must never be written, and masking them needs vLLM 0\.36"):
        pointed(changed_model(path, {"tokenizer.ggml.suppress_tokens": [9]}), (0, 26))
    with pytest.raises(qgen.Error, match=r"runs in vLLM 0\.26 and 0\.36, and this is 0\.30"):
        pointed(path, (0, 30))
    for case, name in (("deepseek_v3", "deepseek2"), ("gemma4", "gemma4"), ("qwen3_5_moe", "qwen35moe")):
        with pytest.raises(qgen.Error, match=rf"architecture '{name}', which needs vLLM 0\.36"):
            pointed(converted(case), (0, 26))


def test_dense_experts_are_left_to_vllm_where_it_can_take_them(path, converted, run):
    tiny_model(path, "qwen3_moe", hidden_size=64)
    run("quantize", path, "second.gguf", "--format", "Q8_0", "--tensor", "blk.1.ffn_*_exps=keep")
    assert AutoConfig.from_pretrained(pointed("second.gguf").model).quantization_config["dense_experts"] == [1]
    run("quantize", path, "some.gguf", "--format", "Q8_0", "--tensor", "ffn_down_exps=keep")
    with pytest.raises(qgen.Error, match=r"blk\.0\.ffn_down_exps\.weight must all be quantized, or none"):
        pointed("some.gguf")
    with pytest.raises(qgen.Error, match="has a bias, and in vLLM such experts must be quantized"):
        pointed(converted("gpt_oss"))
