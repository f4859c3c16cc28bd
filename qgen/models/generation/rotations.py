"""Describes to the fused step how positions act on each layer's queries and keys."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from qgen.models.generation.places import Nowhere, Unfit
from qgen.runtime.cuda.step.transformer import Rotation


class Rotations:
    """With LongRoPE, a text of more than `most_short_positions` has other frequencies, at all its positions."""

    def __init__(self, rotary: Any, place: Nowhere) -> None:
        self._rotary, self._place, self._kept = rotary, place, list[Tensor]()
        self._known: dict[tuple[str | None, bool, bool], Rotation] = {}
        self._is_by_kind = isinstance(rotary.rope_type, dict)  # of layer
        kinds = set(rotary.rope_type.values()) if self._is_by_kind else {rotary.rope_type}
        if "dynamic" in kinds or (self._is_by_kind and "longrope" in kinds):
            raise Unfit("its rotation changes with the length")
        self._settings = rotary.config.rope_parameters
        self.most_short_positions: int | None = None
        if "longrope" in kinds:
            self.most_short_positions = self._settings["original_max_position_embeddings"]

    def of(self, attention: Any, kind: str | None, *, is_long: bool) -> Rotation:
        """`kind` is the layer's among the configuration's `layer_types`."""
        key = kind if self._is_by_kind else None, bool(getattr(attention, "use_rope", True)), is_long
        if key not in self._known:
            self._known[key] = self._new(*key)
        rotated, size = 2 * self._known[key].frequencies.layout.shape[0], attention.head_dim
        if not rotated or (rotated != size and size % 16 == 0 and rotated % 16):
            raise Unfit(f"its rotation takes {rotated} of a head's {size} values, which is no multiple of 16")
        return self._known[key]

    def _new(self, kind: str | None, rotates: bool, is_long: bool) -> Rotation:
        rotary, prefix = self._rotary, f"{kind}_" if kind else ""
        frequencies, factor = getattr(rotary, f"{prefix}inv_freq"), getattr(rotary, f"{prefix}attention_scaling")
        if self.most_short_positions:  # the module overwrites those in every call
            length = self.most_short_positions + is_long
            frequencies, _ = ROPE_INIT_FUNCTIONS["longrope"](rotary.config, frequencies.device, seq_len=length)
        self._kept.append(frequencies.float() if rotates else torch.zeros_like(frequencies, dtype=torch.float32))
        rotation = Rotation(self._place.array(self._kept[-1]), float(factor) if rotates else 1)
        if growth := self._settings.get("llama_4_scaling_beta"):
            return rotation._replace(growth=growth, growth_period=self._settings["original_max_position_embeddings"])
        return rotation
