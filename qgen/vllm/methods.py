"""How vLLM's layers call packed weights. Loading gives each of them a module `packed`."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import extract_layer_index


def method_for(layer: Any, path: str, dense_experts: Container[int]) -> Any:
    """None leaves a layer to vLLM. It has kernels for the `dense_experts`, which are named by their layers' numbers."""
    if path.endswith(".kv_b_proj"):  # latent attention multiplies by each head's part of it, and needs those dense
        return UnquantizedLinearMethod()
    if isinstance(layer, RoutedExperts):
        return None if extract_layer_index(path) in dense_experts else ExpertsMethod(layer.moe_config)
    return MatrixMethod() if isinstance(layer, LinearBase | VocabParallelEmbedding) else None


class MatrixMethod(LinearMethodBase):
    requires_device_loading = False

    def create_weights(self, layer: Any, *sizes: Any, **options: Any) -> None:
        """A `weight` without memory, for vLLM's code to load into.

        Some linear layers would go round this method, to a kernel of their own, if they found floats there.
        """
        with torch.device("meta"):
            UnquantizedLinearMethod.create_weights(self, layer, *sizes, **options)
        if isinstance(layer, LinearBase):
            layer.weight.data = layer.weight.data.to(torch.uint8)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y: Tensor = layer.packed(x, bias)
        return y

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        rows: Tensor = layer.packed.rows(ids)
        return rows


class ExpertsMethod(FusedMoEMethodBase):
    requires_device_loading = False

    def create_weights(self, layer: Any, *sizes: Any, **options: Any) -> None:
        """Experts are cut straight from the file."""

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read that."""

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any) -> Tensor:
        """vLLM runs the shared experts itself. Its map gives -1 for another rank's expert, which then adds nothing."""
        if layer.expert_map is not None:
            topk_ids = torch.where(topk_ids < 0, topk_ids, layer.expert_map[topk_ids])
        y: Tensor = layer.packed(x, topk_ids.int(), topk_weights.float())  # as most routers give them
        return y
