"""Lets transformers resize a packed vocabulary. The old rows keep their bytes, and new ones are quantized."""

from typing import Any

import numpy as np
from torch import nn

from qgen.codegen.errors import Error
from qgen.runtime.problem import round_up
from qgen.torch.dense_output import DenseOutputLayer
from qgen.torch.layers import Embedding, Linear, ScaledEmbedding
from qgen.torch.packed import Packed, packed_in
from qgen.torch.patching import Method, around
from qgen.torch.unpacking import dense_layers, swap_layers


@around("transformers.modeling_utils.PreTrainedModel._resize_token_embeddings")
def _resize(
    resize: Method, model: Any, size: int | None, multiple: int | None = None, *args: Any, **kwargs: Any
) -> Any:
    """transformers works on dense copies, so the new rows start as they would in a dense model."""
    before = _ends_of(model)
    ours = [layer for layer in before if packed_in(layer) or isinstance(layer, DenseOutputLayer)]
    rows = {len(layer.weight) for layer in ours}
    if all(round_up(size or own, multiple or 1) == own for own in rows):  # none of ours changes
        return resize(model, size, multiple, *args, **kwargs)
    if not all(isinstance(layer, nn.Linear | Embedding) for layer in ours):
        raise Error("a packed layer that has an adapter cannot be resized; resize the model before adding the adapter")
    dense = dense_layers(model, (layer for layer in before if isinstance(layer, Linear | Embedding)))
    swap_layers(model, dense)
    try:
        resize(model, size, multiple, *args, **kwargs)
        resized: dict[Packed, Packed] = {}
        after = [_in_the_kind_of(*pair, resized) for pair in zip(before, _ends_of(model), strict=True)]
    except BaseException:
        _swap_ends(model, before)
        raise
    _swap_ends(model, after)
    return model.get_input_embeddings()


def _ends_of(model: Any) -> list[Any]:
    return [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]


def _swap_ends(model: nn.Module, layers: list[nn.Module]) -> None:
    swap_layers(model, {old: new for old, new in zip(_ends_of(model), layers, strict=True) if old is not new})


def _in_the_kind_of(old: nn.Module, new: Any, resized: dict[Packed, Packed]) -> Any:
    """`resized` has the weights that are done, which a tied layer then shares."""
    if isinstance(old, DenseOutputLayer):
        return DenseOutputLayer(new.weight, new.bias).train(old.training)
    if not isinstance(old, Linear | Embedding):
        return new
    if (packed := old.packed) not in resized:
        kept, added = packed.packed()[: len(new.weight)], new.weight[packed.shape[0] :].detach().float().cpu().numpy()
        rows = np.concatenate([kept, packed.format.quantize(added)])
        resized[packed] = Packed(packed.format, rows, packed.like.device, packed.like.dtype)
    if isinstance(old, ScaledEmbedding):
        return ScaledEmbedding(resized[packed], old.embed_scale, old.dense_class).train(old.training)
    layer = type(old)(resized[packed], new.bias) if isinstance(old, Linear) else Embedding(resized[packed])
    return layer.train(old.training)
