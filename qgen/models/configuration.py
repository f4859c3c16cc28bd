"""A GGUF model's transformers configuration and tensor names, from the record of its architecture."""

from collections.abc import Callable
from typing import Any

from transformers import AutoConfig

from qgen.codegen.errors import Error
from qgen.gguf.file import GgufFile
from qgen.models.architectures import Architecture, architecture_of
from qgen.models.metadata import Metadata
from qgen.models.vocabulary import Vocabulary


def keys_of(file: GgufFile) -> Metadata:
    """The keys that start with the architecture's name."""
    return Metadata(file, f"{architecture_of(file).name}.")


def config_of(file: GgufFile, vocabulary: Vocabulary) -> Any:
    architecture, keys = architecture_of(file), keys_of(file)
    _refuse_what_no_architecture_has(file, architecture, keys)
    settings = {name: read(keys) for name, read in architecture.settings.items()}
    settings |= {"vocab_size": file["token_embd.weight"].shape[0], "tie_word_embeddings": "output.weight" not in file}
    for role in ("bos", "eos", "pad"):
        index = vocabulary.roles.get(role, -1)
        settings[f"{role}_token_id"] = index if 0 <= index < settings["vocab_size"] else None
    for flag, roles in architecture.bias_flags.items():
        stems = (*roles, "attn_qkv") if "attn_q" in roles else roles
        settings[flag] = any(name.endswith(tuple(f".{stem}.bias" for stem in stems)) for name in file)
    if architecture.rotary:
        settings["rope_parameters"] = architecture.rotation(keys)
    return _config(architecture, settings, keys)


def _config(architecture: Architecture, settings: dict[str, Any], keys: Metadata) -> Any:
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    if width % heads == 0:
        return AutoConfig.for_model(architecture.model_type, **settings)
    if "head_dim" not in settings:
        raise keys.refusal("attention.head_count", f"it must divide the width, {width}")
    # transformers' configuration refuses such a width, although its model needs no more than the size of a head.
    config = AutoConfig.for_model(architecture.model_type, **settings | {"hidden_size": heads})
    config.hidden_size = width
    return config


def _refuse_what_no_architecture_has(file: GgufFile, architecture: Architecture, keys: Metadata) -> None:
    """llama.cpp reads these keys whatever the architecture is, and they would change the result."""
    if not architecture.experts and keys.value("expert_count", 0):
        raise Error(f"{keys.path} has the architecture {architecture.name!r} with experts, which qgen does not load")
    if not 0 < keys.value("block_count", 0) <= len(file):
        raise Error(f"{keys.path} is damaged: its number of layers does not fit its {len(file)} tensors")
    keys.expect("attention.causal", True)
    if not architecture.has_draft_layers:
        keys.expect("nextn_predict_layers", 0)
    if "n_group" not in architecture.settings:
        keys.expect("expert_group_count", 0, 1)
    if (rotated := "prism.hadamard.version") in file.metadata:
        raise Metadata(file).refusal(rotated, "qgen does not load weights that were rotated in this way")


def tensor_namer(file: GgufFile, model: Any) -> Callable[[str], str]:
    """From the path of a module in transformers to the name of its tensors, without `.weight` or `.bias`."""
    stems = {path: stem for stem, path in architecture_of(file).parts(model)}
    return lambda path: stems.get(path, path)
