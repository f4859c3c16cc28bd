"""How a model's keys scale the angles by which positions rotate q and k."""

import math
from typing import Any

from qgen.models.metadata import Metadata

_KIND, _LOG_MULTIPLIER = "rope.scaling.type", "rope.scaling.yarn_log_multiplier"
ROPE_FACTORS = "rope_freqs.weight"  # a divisor for each angle
LONG_ROPE_FACTORS = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}


def rope_parameters(keys: Metadata) -> dict[str, Any]:
    """The setting of that name in a transformers configuration."""
    if keys.value(_KIND, "") == "yarn":
        keys.expect(_LOG_MULTIPLIER, 0)
    return _scaled(keys)


def tempered_rope_parameters(keys: Metadata) -> dict[str, Any]:
    """For a family whose queries grow with the logarithm of their position, and which damps YaRN's gain."""
    damping = {"mscale": 1.0, "mscale_all_dim": keys.amount(_LOG_MULTIPLIER, 0.0)}
    growth = {"llama_4_scaling_beta": keys.amount("attention.temperature_scale", 0.0)}
    return _scaled(keys) | damping | growth | {"original_max_position_embeddings": original_context(keys)}


def damped_rope_parameters(keys: Metadata) -> dict[str, Any]:
    """For a family that moves YaRN's gain to the whole score. Its files hold a tenth of transformers' setting."""
    parameters, damping = _scaled(keys), 10 * keys.amount(_LOG_MULTIPLIER, 0.0)
    if parameters["rope_type"] == "yarn" and damping:
        parameters |= {"mscale": damping, "mscale_all_dim": damping}
    return parameters


def long_rope_parameters(keys: Metadata, rotated: int) -> dict[str, Any]:
    """For a family that may have LongRoPE: divisors for the angles of short texts, and others for those of long ones.

    `rotated` is the number of a head's values that positions rotate.
    """
    keys.expect(_KIND, "none", "linear", "longrope")
    keys.expect("rope.section_order", "tyxz")
    for key in ("rope.scaling.factor", "rope.scale_linear"):
        keys.expect(key, 1, 0)
    base = {"rope_theta": keys.amount("rope.freq_base", 1e4)}
    if not any(name in keys.file for name in LONG_ROPE_FACTORS.values()):
        return base | {"rope_type": "default"}
    return {
        **base,
        **{setting: keys.tensor(name, rotated // 2).tolist() for setting, name in LONG_ROPE_FACTORS.items()},
        "rope_type": "longrope",
        "original_max_position_embeddings": original_context(keys),
        "factor": max(keys.size("context_length") / original_context(keys), 1.0),
        "attention_factor": rope_gain(keys),
    }


def _scaled(keys: Metadata) -> dict[str, Any]:
    keys.expect(_KIND, "linear", "yarn", "none")
    keys.expect("rope.section_order", "tyxz")
    kind = keys.value(_KIND, "linear")
    factor = keys.amount("rope.scaling.factor" if "rope.scaling.factor" in keys else "rope.scale_linear", 1.0)
    base = {"rope_theta": keys.amount("rope.freq_base", 1e4)}
    if kind == "yarn":
        return base | {"rope_type": kind, "factor": factor} | _yarn(keys, factor)
    if kind == "linear" and factor != 1:
        return base | {"rope_type": kind, "factor": factor}
    return base | {"rope_type": "default"}


def rope_gain(keys: Metadata) -> float:
    """A further factor on the rotated q and k, for which transformers has a setting only with LongRoPE."""
    return keys.value("rope.scaling.attn_factor", 1.0)


def original_context(keys: Metadata) -> int:
    return keys.size("rope.scaling.original_context_length", keys.size("context_length"))


def _yarn(keys: Metadata, factor: float) -> dict[str, Any]:
    """llama.cpp's converter writes the keys `yarn_*` from the original model. They mean what they meant there."""
    keys.expect("rope.scaling.yarn_ext_factor", 1)
    parameters = {
        "original_max_position_embeddings": original_context(keys),
        "beta_fast": keys.amount("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": keys.amount("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": keys.value("rope.scaling.yarn_truncate", True),
    }
    # Two settings end up in this key. transformers' `attention_factor` replaces YaRN's usual gain. Some models have an
    # `attn_factor` that is the inverse of that gain instead, and neither transformers nor llama.cpp applies it.
    gain, usual_gain = keys.amount("rope.scaling.yarn_attn_factor", 0.0), 1 + 0.1 * math.log(factor)
    if gain and not math.isclose(gain * usual_gain, 1, rel_tol=1e-4):
        parameters["attention_factor"] = gain
    return parameters
