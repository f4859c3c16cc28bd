"""Lets vLLM write with each model, one after the other, since its imports take most of the time.

usage: writing.py JOBS.json RESULTS.json. A job has LLM's `options`, and `prompts` or a `chat`. With
`pretends`, it writes nonsense, but tells which kernels a GPU would be asked for.
"""

import json
import sys
import tempfile
import traceback
from pathlib import Path
from unittest.mock import patch

from qgen.runtime.cuda.compilers import Compiler


def products(model):
    """Of each kind of layer that has qgen's weights: its class, and how many packed matrices it holds."""
    layers = {
        path.rpartition(".")[2]: layer.packed for path, layer in model.named_modules() if "packed" in layer._modules
    }
    return {
        name: [type(own).__name__, sum(hasattr(part, "operands") for part in own.modules())]
        for name, own in layers.items()
    }


def written(job):
    from torch._dynamo.utils import counters
    from vllm import LLM, SamplingParams
    from vllm.compilation.counter import compilation_counter
    from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
    from vllm.model_executor.models import registry
    from vllm.v1.executor import uniproc_executor

    # 0.26's TCP store would listen on every address.
    uniproc_executor.get_distributed_init_method = lambda *_: f"file://{tempfile.mkdtemp()}/store"
    registry._run_in_subprocess = lambda inspect: inspect()  # which would import all again, for each family
    usual = {"quantization": "qgen", "dtype": "float32", "enforce_eager": True, "max_model_len": 90}
    usual |= {"kv_cache_memory_bytes": 64 << 20, "gpu_memory_utilization": 0.05, "max_num_batched_tokens": 128}
    llm = None
    counters.clear()
    try:
        llm = LLM(**usual | {"max_num_seqs": 4} | job["options"])
        greedy = SamplingParams(temperature=0, max_tokens=job["tokens"], logprobs=0)
        with patch.object(Compiler, "build", autospec=True, side_effect=Compiler.build) as builds:
            outputs = llm.chat([job["chat"]], greedy) if "chat" in job else llm.generate(job["prompts"], greedy)
        texts = [
            (output.prompt_token_ids, own.token_ids, own.cumulative_logprob)
            for output in outputs
            for own in output.outputs
        ]
        is_alone = llm.llm_engine.vllm_config.parallel_config.world_size == 1
        own = llm.apply_model(products)[0] if is_alone else None
        graphs = {"graphs": counters["stats"]["unique_graphs"], "captured": compilation_counter.num_cudagraph_captured}
        late = [call.args[1].symbol for call in builds.call_args_list]
        return {"texts": texts, "products": own, "late": late, **graphs}
    except Exception as error:
        traceback.print_exc()
        return {"error": str(error)}
    finally:
        if llm:
            llm.llm_engine.engine_core.shutdown()
        destroy_model_parallel()
        destroy_distributed_environment()


def run(job):
    if not job.get("pretends"):
        return written(job)
    from pretending import pretended_gpu

    with pretended_gpu() as asked:
        result = written(job)
    first, *later = asked or [set()]
    launched = set().union(*later)
    return result | {"texts": [], "launched": len(launched), "late": [kernel.symbol for kernel in launched - first]}


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps({name: run(job) for name, job in jobs.items()}))
