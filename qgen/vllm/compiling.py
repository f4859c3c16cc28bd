"""Compiles and loads every kernel that a rank's layers can launch, so that no request waits for the compiler."""

from collections.abc import Iterator
from typing import Any

from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from qgen.codegen.targets.cuda import kernels
from qgen.models import launches
from qgen.runtime.arrays import type_name
from qgen.runtime.cuda.backend import CudaBackend
from qgen.runtime.cuda.step.ahead import product_kernels
from qgen.runtime.problem import Problem
from qgen.torch.layers import Experts
from qgen.torch.operators.backends import Stored
from qgen.torch.packed import Packed, packed_in
from qgen.vllm.products import Gated, SideBySide, Vocabulary


def compile_ahead(model: Any, config: Any) -> None:
    """`config` is vLLM's whole configuration. Weights on the CPU need no kernels."""
    some = next((Stored(*packed.operands()) for packed in packed_in(model)), None)
    if not some or not some.runs_kernels:
        return
    backend, dtype = some.weights().device, type_name(config.model_config.dtype)
    assert isinstance(backend, CudaBackend)
    batch = config.scheduler_config.max_num_batched_tokens
    wanted, most_tokens = [kernels.GATHER], dict[Problem, int]()
    for layer in model.modules():
        match getattr(layer, "packed", None):
            case Vocabulary(matrix=Packed() as matrix):
                wanted.append(kernels.dequantize(matrix.format))
                if isinstance(layer, ParallelLMHead):  # it may take a token as two, to keep outliers apart
                    most_tokens |= dict.fromkeys(launches.output_products(matrix, layer.bias), 2 * batch)
            case Experts() as experts:  # with data parallelism they get the tokens of all ranks
                routing = launches.Routing(layer.top_k, ids="int32", mix="float32")
                products = launches.expert_products(experts, dtype, routing)
                most_tokens |= dict.fromkeys(products, layer.moe_config.dp_size * batch)
            case Gated() | SideBySide():
                most_tokens = dict.fromkeys(_linear_products(layer, dtype), batch) | most_tokens
    for product, tokens in most_tokens.items():
        wanted += product_kernels(backend.gpu, [product], tokens)
    backend.load_kernels(wanted)


def _linear_products(layer: Any, dtype: str) -> Iterator[Problem]:
    is_added_elsewhere = layer.skip_bias_add or (isinstance(layer, RowParallelLinear) and layer.tp_rank > 0)
    own, bias = layer.packed, None if is_added_elsewhere else layer.bias
    if isinstance(own, Gated):
        yield from launches.gated_products(own.gate, own.up, own.activation, dtype, bias, bias)
    elif own.is_packed:
        yield launches.linear_product(own.matrices, dtype, bias)
    else:
        yield from (launches.linear_product([one], dtype, None) for one in own.matrices if isinstance(one, Packed))
