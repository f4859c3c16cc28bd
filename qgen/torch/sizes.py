"""Makes the libraries count a model's packed weights, and keeps them from resizing those."""

import math
from collections.abc import Iterable
from typing import Any

from torch import nn

from qgen.codegen.errors import Error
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


@around("transformers.modeling_utils.PreTrainedModel.resize_token_embeddings")
def _resize_token_embeddings(
    resize: Method,
    model: Any,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Refuses first, or a dense embedding would be resized before the packed output layer failed."""
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if packed_in(model) else ():
        for packed in packed_in(layer) if layer is not None else ():
            rows = packed.shape[0]
            wanted = new_num_tokens or rows
            if wanted + -wanted % (pad_to_multiple_of or 1) != rows:
                raise Error(f"a packed layer of {rows} tokens cannot be resized; resize the model before quantizing it")
    return resize(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)
