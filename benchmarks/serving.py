"""Tokens a second in vLLM: of a GGUF file with qgen, and of random weights of its shape in bf16 and with Marlin.

Marlin's are int4 in groups of 128, with a bf16 output layer. Each contender has a process of its own, and everything
stays on the loopback address.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import qgen

ENVIRONMENT = {
    **{"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"},
    **{"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
    **{"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"},
    **{"VLLM_USE_DEEP_GEMM": "0", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"},
}
ENGINE = {
    **{"skip_tokenizer_init": True, "enable_prefix_caching": False, "max_model_len": 1024, "max_num_seqs": 64},
    **{"max_num_batched_tokens": 2048, "gpu_memory_utilization": 0.2, "kv_cache_memory_bytes": 6 << 30},
}
CONTENDERS = "qgen", "bf16", "marlin"


class Rates(NamedTuple):
    reads: float
    writes: float


def source(contender: str, path: Path, folder: Path) -> dict[str, Any]:
    """The arguments that give vLLM a contender's model."""
    from torch import nn

    from qgen.models.architectures import architecture_of
    from qgen.vllm.folder import empty_model

    if contender == "qgen":
        return {"model": str(path), "quantization": "qgen"}
    file = qgen.read_gguf(path)
    model, architecture = empty_model(file), architecture_of(file)
    model.config.architectures, model.config.dtype = [type(model).__name__], "bfloat16"
    if contender == "marlin":
        layer = model.get_submodule(architecture.layers)[0]
        names = [name for name, module in layer.named_modules() if isinstance(module, nn.Linear)]
        if architecture.experts or not names:
            raise qgen.Error("Marlin is timed only on dense models of linear layers; leave it out of --contenders")
        int4 = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
        model.config.quantization_config = int4 | {"modules_in_block_to_quantize": names}
    model.config.save_pretrained(folder)
    choice = {"linear_backend": "marlin"} if contender == "marlin" else {}  # on Hopper vLLM would take Machete
    return {"model": str(folder), "load_format": "dummy", **choice}


def seconds(llm: Any, sequences: int, depth: int, written: int) -> float:
    from vllm import SamplingParams

    ids = range(min(1000, llm.model_config.get_vocab_size()))
    prompts = [{"prompt_token_ids": random.choices(ids, k=depth)} for _ in range(sequences)]
    greedy = SamplingParams(temperature=0, max_tokens=written, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    llm.generate(prompts, greedy, use_tqdm=False)
    return time.perf_counter() - start


def measure(contender: str, options: argparse.Namespace) -> dict[int, Rates]:
    """Writing takes the time by which a run of many tokens outlasts a run of one."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM's log stays out of the table
    from vllm import LLM
    from vllm.v1.executor import uniproc_executor

    rates, depth, written = {}, options.depth, options.written
    with tempfile.TemporaryDirectory() as folder:
        uniproc_executor.get_distributed_init_method = lambda *_: f"file://{folder}/store"  # 0.26's listens everywhere
        llm = LLM(**source(contender, options.model, Path(folder, "model")) | ENGINE | options.engine)
        for sequences in options.sequences:
            seconds(llm, sequences, depth, written=8)
            reading, whole = (
                statistics.median(seconds(llm, sequences, depth, count) for _ in range(options.rounds))
                for count in (1, written + 1)
            )
            rates[sequences] = Rates(depth * sequences / reading, written * sequences / (whole - reading))
        llm.llm_engine.engine_core.shutdown()
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--sequences", nargs="+", type=int, default=[1, 4, 16, 64])
    parser.add_argument("--depth", type=int, default=512, help="the tokens that each sequence reads")
    parser.add_argument("--written", type=int, default=128, help="the tokens that it then writes")
    parser.add_argument("--rounds", type=int, default=3, help="of which the median counts")
    parser.add_argument("--engine", type=json.loads, default={}, help="further arguments of vLLM's LLM, in JSON")
    options, results = parser.parse_args(), dict[str, dict[int, Rates]]()
    os.environ.update(ENVIRONMENT)
    print("contender", "sequences", "reads", "writes", sep="\t", flush=True)
    for contender in options.contenders:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[contender] = process.submit(measure, contender, options).result()
        for sequences, rates in results[contender].items():
            print(contender, sequences, *map(round, rates), sep="\t", flush=True)
    ours = results.pop("qgen", {})
    for peer, theirs in results.items():
        for sequences, rates in ours.items():
            ratios = (f"{own / other:.2f}" for own, other in zip(rates, theirs[sequences], strict=True))
            print(f"qgen/{peer}", sequences, *ratios, sep="\t")


if __name__ == "__main__":
    main()
