"""All that differs for vLLM 0.26, which is the last release for torch 2.11."""

import math
from typing import Any

from qgen.codegen.errors import Error
from qgen.gguf.file import GgufFile
from qgen.models.architectures import architecture_of
from qgen.models.vocabulary import Vocabulary
from qgen.runtime.cuda.releases import dotted

OLDER, CURRENT = (0, 26), (0, 36)


def adapt_to_older_vllm(file: GgufFile, model: Any, release: tuple[int, int]) -> None:
    """Changes the configuration of the transformers model, or refuses the file."""
    architecture, needed = architecture_of(file), f"needs vLLM {dotted(CURRENT)}"
    if release != OLDER:  # it may have only some of the differences
        raise Error(f"qgen runs in vLLM {dotted(OLDER)} and {dotted(CURRENT)}, and this is {dotted(release)}")
    if not architecture.runs_in_older_vllm:
        raise Error(f"{file.paths[0]} has the architecture {architecture.name!r}, which {needed}")
    if Vocabulary(file).suppressed():
        raise Error(f"{file.paths[0]} has tokens that must never be written, and masking them {needed}")
    rotation = model.config.rope_parameters if architecture.rotary else {}
    # It ignores the settings that change YaRN's gain, except for latent attention, and has a factor of its own instead.
    if rotation.get("rope_type") == "yarn" and "kv_lora_rank" not in architecture.settings:
        usual_gain = 1 + 0.1 * math.log(max(rotation["factor"], 1))
        rotation["attn_factor"] = model.get_submodule(architecture.rotary).attention_scaling / usual_gain
