"""Makes the libraries count a model's packed weights."""

import math
from collections.abc import Iterable

from torch import nn

from qgen.torch.layers import Embedding
from qgen.torch.packed import Packed, packed_in
from qgen.torch.patching import Method, around


def _count(tensors: Iterable[Packed]) -> int:
    return sum(math.prod(packed.shape) for packed in tensors)


@around("transformers.modeling_utils.PreTrainedModel.num_parameters")
@around("diffusers.models.modeling_utils.ModelMixin.num_parameters")
def _num_parameters(
    count: Method, model: nn.Module, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    dense: int = count(model, only_trainable, exclude_embeddings)
    excluded = {layer.packed for layer in model.modules() if exclude_embeddings and isinstance(layer, Embedding)}
    return dense if only_trainable else dense + _count(packed_in(model) - excluded)


@around("peft.peft_model.PeftModel.get_nb_trainable_parameters")
@around("peft.mixed_model.PeftMixedModel.get_nb_trainable_parameters")
def _trainable_and_all_parameters(count: Method, model: nn.Module) -> tuple[int, int]:
    trainable, dense = count(model)
    return trainable, dense + _count(packed_in(model))
