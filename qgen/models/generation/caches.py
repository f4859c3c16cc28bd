"""Copies keys and values between a transformers cache and the fused step's.

In transformers, a batch's sequences have equally many slots, and a mask says which are padding. The step stores no
padding, so a token's position there is the number of real tokens before it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from qgen.codegen.step_arguments import TILE_PLACES


def is_plain_call(model: Any, config: Any, inputs: dict[str, Any], further_layers: Sequence[type] = ()) -> bool:
    """Whether a call of `generate` needs only logits and an ordinary cache, as the fused step and graph replay do.

    Beside those with keys and values, the cache may have layers of the classes `further_layers`.
    """
    wants_more = config.output_attentions or config.output_hidden_states or config.is_assistant or model.training
    return not wants_more and bool(inputs.get("use_cache")) and _is_plain(inputs.get("cache"), further_layers)


def _is_plain(cache: Any, further_layers: Sequence[type]) -> bool:
    kinds = (DynamicLayer, DynamicSlidingWindowLayer, *further_layers)
    return type(cache) is DynamicCache and not cache.offloading and all(type(layer) in kinds for layer in cache.layers)


def take_from(cache: Any, mask: Tensor, tiles: Tensor) -> None:
    """`mask` is that of the cache's slots, and `tiles` has the shape of the step's cache."""
    sequences, slots = mask.to(tiles.device).nonzero(as_tuple=True)
    positions = (mask.cumsum(1) - 1).to(tiles.device)[sequences, slots]
    for number, layer in enumerate(cache.layers):
        dropped = mask.shape[1] - layer.keys.shape[2]  # by a sliding window
        which: Any = slots >= dropped if dropped else slice(None)
        sequence, position = sequences[which], positions[which]
        values = torch.stack([stored[sequence, :, slots[which] - dropped] for stored in (layer.keys, layer.values)], 2)
        padded = torch.nn.functional.pad(values, (0, tiles.shape[5] * 8 - values.shape[-1]))
        eights = torch.unflatten(padded, -1, (-1, 8))
        tiles[sequence, number, :, position // TILE_PLACES, :, :, position % TILE_PLACES] = eights.to(tiles.dtype)


def give_to(cache: Any, mask: Tensor, tiles: Tensor, head_size: int, dtype: torch.dtype) -> None:
    """Appends the slots of `mask` that the cache lacks. Padding gets a neighbour's values, which nothing reads."""
    positions = (mask.cumsum(1) - 1).clamp_min(0)[:, cache.get_seq_length() :].to(tiles.device)
    sequences = torch.arange(len(mask), device=tiles.device)[:, None]
    for number in range(tiles.shape[1]):
        values = tiles[sequences, number, :, positions // TILE_PLACES, :, :, positions % TILE_PLACES].flatten(-2)[
            ..., :head_size
        ]
        cache.update(*values.to(dtype).permute(3, 0, 2, 1, 4), number)
