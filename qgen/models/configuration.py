"""A GGUF model's transformers configuration and tensor names, from the tables of transformers and `gguf`."""

from collections.abc import Callable
from typing import Any

import gguf
from gguf import Keys
from transformers import AutoConfig
from transformers.integrations.ggml import GGUF_CONFIG_DEFAULTS_MAPPING, GGUF_CONFIG_MAPPING

from qgen.codegen.errors import Error
from qgen.runtime.gguf_file import GgufFile

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen2moe", "qwen3moe", "gpt2")  # Mistral's files say "llama"

# Sizes that a file states, but that transformers' table leaves at some other model's defaults.
_OVERLOOKED = {
    Keys.Attention.KEY_LENGTH: "head_dim",
    Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: "moe_intermediate_size",
    Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH: "shared_expert_intermediate_size",
    Keys.LLM.CONTEXT_LENGTH: "max_position_embeddings",
}


def architecture_of(file: GgufFile) -> str:
    name = file.metadata.get(Keys.General.ARCHITECTURE)
    if name not in ARCHITECTURES:
        raise Error(f"{file.paths[0]} has the architecture {name!r}; qgen loads {', '.join(ARCHITECTURES)}")
    if "moe" not in name and file.metadata.get(Keys.LLM.EXPERT_COUNT.format(arch=name)):
        raise Error(f"{file.paths[0]} has the architecture {name!r} with experts, which qgen does not load")
    return str(name)


def config_of(file: GgufFile) -> Any:
    arch, metadata = architecture_of(file), file.metadata
    model_type = arch.replace("moe", "_moe")
    names = {f"{arch}.{key}": name for key, name in GGUF_CONFIG_MAPPING[model_type].items()}
    names |= {f"tokenizer.{key}": name for key, name in GGUF_CONFIG_MAPPING["tokenizer"].items()}
    names |= {key.format(arch=arch): name for key, name in _OVERLOOKED.items()}
    values = {name: metadata[key] for key, name in names.items() if isinstance(name, str) and key in metadata}
    values = GGUF_CONFIG_DEFAULTS_MAPPING.get(model_type, {}) | values
    values |= {"vocab_size": file["token_embd.weight"].shape[0], "tie_word_embeddings": "output.weight" not in file}
    if arch == "gpt2":
        values["n_inner"] = values.pop("feed_forward_length", None)
    else:
        values |= {"attention_bias": "blk.0.attn_output.bias" in file, "mlp_bias": "blk.0.ffn_up.bias" in file}
        values["rope_parameters"] = {"rope_theta": float(values.pop("rope_theta", 1e4))} | _rope_scaling(file, arch)
        values.setdefault("num_key_value_heads", values.get("num_attention_heads"))
    if not 0 < metadata.get(Keys.LLM.BLOCK_COUNT.format(arch=arch), 0) <= len(file):
        raise Error(f"{file.paths[0]} is damaged: its number of layers does not fit its {len(file)} tensors")
    return AutoConfig.for_model(model_type, **values)


def _rope_scaling(file: GgufFile, arch: str) -> dict[str, Any]:
    kind, factor, length = (
        file.metadata.get(key.format(arch=arch))
        for key in (Keys.Rope.SCALING_TYPE, Keys.Rope.SCALING_FACTOR, Keys.Rope.SCALING_ORIG_CTX_LEN)
    )
    if kind == "none" or not factor:
        return {"rope_type": "default"}
    if kind not in (None, "linear", "yarn"):
        raise Error(f"{file.paths[0]} scales its positions by {kind!r}; qgen knows linear and yarn")
    original = {"original_max_position_embeddings": length} if kind == "yarn" and length else {}
    return {"rope_type": kind or "linear", "factor": float(factor)} | original


def tensor_namer(file: GgufFile, layers: int) -> Callable[[str], str]:
    """From the name of a module in transformers to that of its tensors, without `.weight` or `.bias`."""
    arch = next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture_of(file))
    names = gguf.get_tensor_name_map(arch, layers)
    return lambda module: names.get_name(module) or module
