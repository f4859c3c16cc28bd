"""Real vLLM, as a rule on the CPU, in processes that listen and connect on the loopback address only."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest
import torch
from mock_hub import serving
from models import changed_model, real_model, tiny_model
from support import MY3

from qgen.cli import main
from qgen.torch import load_model, load_tokenizer

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")

HERE, SMOL = Path(__file__).parent, "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "Answer in one word. What is the capital of France?"}]
PROMPTS = [{"prompt_token_ids": ids} for ids in (list(range(5, 22)), [1, 7, 100, 299, 9])]
CONVERTED = "mixtral ministral3 smollm3 granite gemma2 gemma3 gemma4 gemma4_moe phi3 phi4_mini gpt_oss glm4 glm4_moe"
CONVERTED += " deepseek_v2 deepseek_v3 qwen3_5 qwen3_5_moe"
TINY = "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "gpt2"
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture
def environment(tmp_path):
    quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_LOGGING_LEVEL": "WARNING"}
    loopback = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    paths = os.pathsep.join([str(HERE / "on_cpu"), str(HERE.parents[1])])
    on_cpu = {"PYTHONPATH": paths, "TORCHDYNAMO_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    folders = {"QGEN_CACHE_DIR": str(tmp_path / "cache"), "VLLM_CACHE_ROOT": str(tmp_path / "vllm")}
    return os.environ | quiet | loopback | on_cpu | folders


@pytest.fixture
def write(environment, tmp_path):
    """Runs the jobs of writing.py, and checks against `load_model` all that wrote a text."""

    def write(jobs, **tolerances):
        (asked := tmp_path / "jobs.json").write_text(json.dumps(jobs, default=str))
        command = [sys.executable, HERE / "writing.py", asked, answered := tmp_path / "results.json"]
        subprocess.run(command, env=environment | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}, check=True, timeout=600)
        results = json.loads(answered.read_text())
        for name, result in results.items():
            assert ("error" in result) == name.startswith("refused"), (name, result)
            for text in result.get("texts", ()):
                assert_is_the_models_own(jobs[name].get("file") or jobs[name]["options"]["model"], *text, **tolerances)
        return results

    return write


def is_older():
    return version("vllm").startswith("0.26.")


def known(cases):
    """Those of the converted models that the installed vLLM runs."""
    refused = ("deepseek", "gemma4", "qwen3_5") if is_older() else ()
    return [case for case in cases.split() if not case.startswith(refused)]


def job(path, **options):
    return {"options": {"model": path} | options, "prompts": PROMPTS, "tokens": 6}


def assert_is_the_models_own(path, prompt, ids, score, tie=0, error=3e-3):
    """A token may fall short of the likeliest by `tie`. gpt-oss needs that `error`, since vLLM ignores its eps."""
    scores = load_model(path, "cpu")(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(dim=-1)
    chosen = scores[range(len(ids)), ids]
    assert (scores.amax(dim=-1) - chosen).max() <= tie, path
    assert chosen.sum().item() == pytest.approx(score, abs=error), path


def tiny(folder, arch, *options, **changes):
    plain, quantized = folder / f"{arch}.gguf", folder / f"{arch}-quantized.gguf"
    tiny_model(plain, arch, **changes)
    assert main(["quantize", str(plain), str(quantized), "--format", *map(str, options)]) == 0
    return quantized


def test_each_family_writes_the_tokens_of_load_model(write, converted, tmp_path):
    paths = {case: converted(case, "Q8_0") for case in known(CONVERTED)}
    paths |= {arch: tiny(tmp_path, arch, "Q4_K_M") for arch in TINY}
    (tmp_path / "my.quant").write_text(MY3)
    mix = tmp_path / "my.quant", "--tensor", "attn_v=Q6_K", "--tensor", "ffn_gate=Q4_0"
    paths["llama"] = tiny(tmp_path, "llama", *mix, rope_parameters=LLAMA3, attention_bias=True, mlp_bias=True)
    paths["dense"] = tmp_path / "qwen3.gguf"
    extra = changed_model(paths["dense"], edit=lambda tensors: tensors.update({"blk.0.odd.weight": np.ones(4, "f4")}))
    paths |= {"refused tensor": extra, "dense experts": tmp_path / "qwen3_moe.gguf"}
    results = write({name: job(path, max_model_len=24) for name, path in paths.items()})
    assert "has blk.0.odd.weight, for which vLLM's model has no place" in results["refused tensor"]["error"]
    for name in ("llama", "qwen2", "qwen3", "gemma3", "granite"):
        products = results[name]["products"]
        assert (products["qkv_proj"], products["gate_up_proj"]) == (["SideBySide", 3], ["Gated", 2]), name
    assert results["phi3"]["products"]["gate_up_proj"] == ["Gated", 2]


def test_each_kernel_is_compiled_while_the_model_loads(write, converted, tmp_path):
    mix = "Q4_K_M", "--tensor", "ffn_gate=Q4_0", "--tensor", r"blk.1.attn_k=keep"
    paths = {case: converted(case, "Q8_0") for case in known("gpt_oss gemma4_moe deepseek_v3 qwen3_5")}
    paths["llama"] = tiny(tmp_path, "llama", *mix, attention_bias=True, mlp_bias=True)
    paths["qwen2_moe"] = tiny(tmp_path, "qwen2_moe", "Q4_K_M")
    results = write({name: job(path, dtype="bfloat16") | {"pretends": True} for name, path in paths.items()})
    for name, result in results.items():
        assert result["launched"] > 10, name
        assert result["late"] == [], name


def test_under_vllms_compiler(write, environment, tmp_path):
    """With that variable, its CPU platform traces the whole model and cuts it into pieces, but generates no code."""
    environment |= {"TORCHDYNAMO_DISABLE": "0", "VLLM_CPU_CI_ENV": "1"}
    options = {"enforce_eager": False, "kernel_config": {} if is_older() else {"enable_jit_warmup": False}}
    results = write({arch: job(tiny(tmp_path, arch, "Q4_K_M"), **options) for arch in ("llama", "qwen3_moe")})
    assert {arch: result["graphs"] > 0 for arch, result in results.items()} == {"llama": True, "qwen3_moe": True}


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["llama", *TINY, *CONVERTED.split()])
def test_on_a_gpu_with_its_graphs(case, write, converted, environment, tmp_path):
    """As vLLM runs by default: in bfloat16, compiled, and in CUDA graphs, which the first batch is too large for."""
    if not known(case):
        pytest.skip("this release of vLLM is refused for it")
    environment |= {"PYTHONPATH": os.environ.get("PYTHONPATH", ""), "TORCHDYNAMO_DISABLE": "0"}
    environment |= {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}  # vLLM would compile those first
    path = converted(case, "Q8_0") if case in CONVERTED.split() else tiny(tmp_path, case, "Q4_K_M")
    asked = job(path, dtype="auto", enforce_eager=False, max_num_seqs=8, max_model_len=24)
    asked["prompts"] = [{"prompt_token_ids": list(range(5 + n, 8 + 2 * n))} for n in range(11)]
    result = write({case: asked}, tie=0.75, error=1)[case]  # a wrong token would fall short by about 3
    assert (result["graphs"] > 0, result["captured"] > 0, result["late"]) == (True, True, [])


def test_a_real_model_from_the_hub_chats_and_stops(write, environment, tmp_path):
    path = real_model(SMOL, "Q4_K_M")
    with serving({path.name: path.read_bytes()}) as hub:
        environment |= {"HF_ENDPOINT": hub.address, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hub")}
        results = write({"chat": job("owner/repo:Q4_K_M") | {"file": path, "chat": CHAT, "tokens": 30}})
    assert hub.fetched == [path.name]
    ((prompt, ids, _),) = results["chat"]["texts"]
    tokenizer = load_tokenizer(path)
    assert prompt == tokenizer.apply_chat_template(CHAT, add_generation_prompt=True).input_ids
    assert "Paris" in tokenizer.decode(ids)
    assert ids[-1] == tokenizer.eos_token_id


def test_two_ranks(write, converted, tmp_path):
    (tmp_path / "my.quant").write_text(MY3)
    dense = tiny(tmp_path, "llama", tmp_path / "my.quant", "--pure", tie_word_embeddings=True, num_key_value_heads=1)
    experts, phi3 = tiny(tmp_path, "mixtral", "Q8_0"), tmp_path / "phi3.gguf"
    assert main(["quantize", str(converted("phi3")), str(phi3), "--format", "Q8_0", "--tensor", "ffn_down=keep"]) == 0
    write(
        {
            "tensors": job(dense, tensor_parallel_size=2),
            "gate and up in one tensor": job(phi3, tensor_parallel_size=2),
            "pipeline": job(dense, pipeline_parallel_size=2),
            "experts' tensors": job(experts, tensor_parallel_size=2),
            "whole experts": job(converted("gpt_oss", "Q8_0"), tensor_parallel_size=2, enable_expert_parallel=True),
        }
    )


def test_a_request_to_the_server(environment):
    path = real_model(SMOL, "Q4_K_M")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--quantization qgen --host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --max-model-len 128"
    options += (
        " --kv-cache-memory-bytes 64M --gpu-memory-utilization 0.05 --max-num-batched-tokens 128 --max-num-seqs 4"
    )
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", path, *options.split()]
    body = json.dumps({"model": str(path), "messages": CHAT, "temperature": 0}).encode()
    request = Request(f"http://127.0.0.1:{port}/v1/chat/completions", body, {"Content-Type": "application/json"})
    with subprocess.Popen(command, env=environment) as server:
        try:
            wait_for(port, server)
            (choice,) = json.load(build_opener(ProxyHandler({})).open(request, timeout=300))["choices"]
        finally:
            server.terminate()
    assert "Paris" in choice["message"]["content"]
    assert choice["finish_reason"] == "stop"


def wait_for(port, server):
    for _ in range(600):
        assert server.poll() is None, "the server has ended"
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.5)
    pytest.fail("the server did not start")


def test_other_models_are_left_alone(environment, tmp_path):
    tiny_model(tmp_path / "m.gguf", "llama").save_pretrained(tmp_path / "model")
    script = """
import sys, qgen
assert "vllm" not in sys.modules
from vllm import EngineArgs
from vllm.model_executor.models import registry
registry._run_in_subprocess = lambda inspect: inspect()
config = EngineArgs(model=sys.argv[1], skip_tokenizer_init=True).create_model_config()
assert (config.model, config.quantization) == (sys.argv[1], None)
assert "qgen.vllm.plugin" in sys.modules and "qgen.torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model"], env=environment, check=True, timeout=300)
