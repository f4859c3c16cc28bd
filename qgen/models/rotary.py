"""The module that gives the angles of positions, with what a file holds beyond the configuration."""

import copy
import math
from typing import Any

import numpy as np
import torch

from qgen.gguf.file import GgufFile
from qgen.models.configuration import keys_of
from qgen.models.positions import ROPE_FACTORS, rope_gain
from qgen.models.tensors import Tensors

_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}  # those of every Llama 3
_CONTEXT = "original_max_position_embeddings"


def rotary_of(file: GgufFile, tensors: Tensors, kind: Any, config: Any) -> Any:
    """Llama 3 stretches its frequencies, and its files hold the factors. `config` gets the settings behind those."""
    rotary = kind(config)
    if not isinstance(rotary.rope_type, str) or rotary.rope_type == "longrope":  # the configuration has said it all
        return rotary
    rotary.attention_scaling *= rope_gain(keys_of(file))
    if ROPE_FACTORS in tensors:
        factors = torch.from_numpy(tensors.take(ROPE_FACTORS, rotary.inv_freq.shape).values().astype(np.float32))
        if rotary.rope_type != "llama3":  # as it is if this configuration has been here before
            config.rope_parameters |= _stretch(rotary, factors)
            rotary.inv_freq, rotary.original_inv_freq = rotary.inv_freq / factors, rotary.inv_freq / factors
    return rotary


def _stretch(plain: Any, factors: torch.Tensor) -> dict[str, Any]:
    """The settings of Llama 3's kind that give these factors, or none if there are no such."""
    most, (low, high) = round(factors.max().item(), 4), _BANDS.values()
    between = (factors > 1.001) & (factors < most / 1.001)
    if plain.rope_type != "default" or _CONTEXT in plain.config.rope_parameters or not between.any():
        return {}
    blends = (most / factors[between] - 1) / (most - 1)
    context = ((low + (high - low) * blends) * math.tau / plain.inv_freq[between]).median().item()
    settings = {"rope_type": "llama3", "factor": most, _CONTEXT: round(context), **_BANDS}
    config = copy.deepcopy(plain.config)
    config.rope_parameters |= settings
    return settings if torch.allclose(type(plain)(config).inv_freq, plain.inv_freq / factors, rtol=1e-5, atol=0) else {}
