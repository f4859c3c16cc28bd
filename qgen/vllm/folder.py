"""The folder that stands for a GGUF file in vLLM: its configuration and tokenizer, and the file's path."""

import hashlib
import math
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from qgen.codegen.errors import Error
from qgen.gguf.file import GgufFile
from qgen.models.architectures import EXPERT_ROLES, architecture_of
from qgen.models.configuration import config_of
from qgen.models.hub import open_model
from qgen.models.rotary import rotary_of
from qgen.models.tensors import Stored, Tensors
from qgen.models.tokenizing import save_tokenizer
from qgen.models.vocabulary import Vocabulary
from qgen.runtime.cache import cache_folder
from qgen.runtime.files import replacing, scratch_folder
from qgen.torch.mixtures import expert_shapes
from qgen.torch.operators.keys import format_key
from qgen.vllm import NAME, older


def point_at_folder(arguments: Any, release: tuple[int, int]) -> None:
    """Changes the `EngineArgs` of that release of vLLM, once, from a file to its folder. The model keeps its name."""
    if Path(arguments.model).parent == cache_folder().absolute() / "vllm":
        return
    if arguments.enable_lora:
        raise Error("qgen does not run vLLM's LoRA adapters; merge the adapter into the file first")
    if arguments.hf_config_path:
        raise Error("a GGUF file has its own configuration; give hf_overrides in place of hf_config_path")
    if arguments.load_format not in ("auto", NAME):
        raise Error(f"qgen loads the file itself, and cannot use the load format {arguments.load_format!r}")
    if arguments.cpu_offload_gb or arguments.offload_group_size:
        raise Error("vLLM cannot offload packed weights to the CPU; take a smaller format, or more GPUs")
    if arguments.revision:
        raise Error("qgen takes only the latest revision from the hub; download another, and give its path")
    file, name = open_model(arguments.model), arguments.model
    vocabulary, has_own_tokenizer = Vocabulary(file), arguments.tokenizer in (None, name)
    with_tokenizer = has_own_tokenizer and not arguments.skip_tokenizer_init
    folder = _written(file, _config(file, release), vocabulary, with_tokenizer)
    arguments.model, arguments.load_format = str(folder), NAME
    arguments.served_model_name = arguments.served_model_name or name
    if suppressed := vocabulary.suppressed():
        arguments.masked_token_ids = [*(arguments.masked_token_ids or ()), *suppressed]
    if has_own_tokenizer:
        arguments.tokenizer = arguments.model


def empty_model(file: GgufFile) -> Any:
    """The transformers model, without memory. vLLM knows the weights by its names."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config_of(file, Vocabulary(file)))


def stored_experts(file: GgufFile, tensors: Tensors, model: Any) -> dict[int, tuple[list[Stored], list[Stored]]]:
    """By the number of each layer that has experts: the weights and any biases of gate, up and down."""
    experts = {}
    for stem, path in architecture_of(file).parts(model):
        if stem.endswith(EXPERT_ROLES[0]):
            module, block = model.get_submodule(path.rpartition(".")[0]), stem.rpartition(".")[0]
            experts[int(block.split(".")[1])] = tensors.experts(block, expert_shapes(module), module.has_bias)
    return experts


def _written(file: GgufFile, config: Any, vocabulary: Vocabulary, with_tokenizer: bool) -> Path:
    """A folder is named after all that it holds, so it is never out of date, and nor is what vLLM compiled for it."""
    parent = cache_folder().absolute() / "vllm"
    parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(parent) as scratch:
        config.save_pretrained(draft := scratch / "draft")
        GenerationConfig(eos_token_id=sorted(vocabulary.stops) or None).save_pretrained(draft)
        if with_tokenizer:
            save_tokenizer(file, draft)
        contents = {path.name: path.read_bytes() for path in sorted(draft.iterdir())}
    folder = parent / hashlib.sha256(b"".join(contents.values())).hexdigest()[:32]
    for name, content in contents.items():
        with replacing(folder / name) as path:
            path.write_bytes(content)
    return folder


def _config(file: GgufFile, release: tuple[int, int]) -> Any:
    architecture, model = architecture_of(file), empty_model(file)
    config = model.config
    config.update(architecture.vllm_settings)
    if architecture.rotary:
        config.rope_parameters = _rotation(file, model, type(model.get_submodule(architecture.rotary)))
        if beta := config.rope_parameters.get("llama_4_scaling_beta"):  # vLLM looks for it here
            context = config.rope_parameters["original_max_position_embeddings"]
            config.llama_4_scaling = {"beta": beta, "original_max_position_embeddings": context}
    if release < older.CURRENT:
        older.adapt_to_older_vllm(file, model, release)
    formats = repr([(name, format_key(tensor.format)) for name, tensor in file.items() if tensor.format])
    config.architectures, config.dtype = [type(model).__name__], torch.bfloat16
    config.quantization_config = {
        "quant_method": NAME,
        "file": str(Path(file.paths[0]).absolute()),
        "formats": hashlib.sha256(formats.encode()).hexdigest(),
        "dense_experts": list(_layers_with_dense_experts(file, model)),
        "release": version("qgen-kernels"),
    }
    return config


def _layers_with_dense_experts(file: GgufFile, model: Any) -> Iterator[int]:
    for number, (weights, biases) in stored_experts(file, Tensors(file, architecture_of(file), model), model).items():
        if all(stored.format for stored in weights):
            continue
        if any(stored.format for stored in weights):
            raise Error(f"{', '.join(stored.tensor.name for stored in weights)} must all be quantized, or none")
        if biases:
            raise Error(f"{weights[0].tensor.name} has a bias, and in vLLM such experts must be quantized")
        yield number


def _rotation(file: GgufFile, model: Any, kind: Any) -> dict[str, Any]:
    """vLLM takes no table of factors for the angles, but only settings."""
    wanted = rotary_of(file, Tensors(file, architecture_of(file), model), kind, model.config)
    if isinstance(wanted.rope_type, str) and not _rotate_alike(kind(model.config), wanted):
        raise Error(f"{file.paths[0]} scales its rotation in a way for which vLLM has no setting")
    return dict(model.config.rope_parameters)


def _rotate_alike(one: Any, other: Any) -> bool:
    has_the_gain = math.isclose(one.attention_scaling, other.attention_scaling, rel_tol=1e-6)
    return has_the_gain and torch.allclose(one.inv_freq, other.inv_freq, rtol=1e-5, atol=0)
