"""Refuses checkpoints from which `from_pretrained` would silently build another model than the one that was saved."""

import copy
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from qgen.codegen.errors import Error
from qgen.torch.dense_output import DenseOutputLayer
from qgen.torch.packed import packed_in
from qgen.torch.patching import Method, around


def _refuse_if_packed(*parts: object) -> None:
    if any(isinstance(part, nn.Module) and packed_in(part) for part in parts):
        _refuse()


def _refuse(*_: object, **__: object) -> NoReturn:
    """Keep its name and module: a pickled model may hold this function as its `save_pretrained`."""
    advice = "call qgen.torch.unpack_model first, or save the model's state_dict(), or only its PEFT adapter"
    raise Error(f"from_pretrained could not read packed layers back; {advice}")


def _refuse_if_beyond_configuration(model: nn.Module) -> None:
    """Of the models that are all dense, only those from `load_model` or `unpack_model` have our output layer."""
    is_from_gguf = any(isinstance(module, DenseOutputLayer) for module in model.modules())
    if is_from_gguf and (lost := next(_beyond_configuration(model), None)):
        advice = "save the model's state_dict(), and load that into the model that load_model gives for the same file"
        raise Error(f"from_pretrained would lose {lost}, which transformers' configuration cannot state; {advice}")


def _beyond_configuration(model: Any) -> Iterator[str]:
    """What a GGUF file has given a model, and a model that is built from its configuration would lack."""
    with torch.device("meta"):
        rebuilt = dict(type(model)(copy.deepcopy(model.config)).named_modules())
    for name, module in model.named_modules():
        if getattr(module, "bias", None) is not None and getattr(rebuilt.get(name), "bias", True) is None:
            yield f"{name}.bias"
        if hasattr(module, "inv_freq"):
            plain = type(module)(model.config)
            # A cast of the model may have rounded its frequencies to 16 bits.
            first = getattr(module, "original_inv_freq", module.inv_freq)  # LongRoPE changes the others as it runs
            if not torch.allclose(first.float().cpu(), plain.inv_freq.cpu(), rtol=2**-8, atol=2**-24):
                yield "the file's rope_freqs"
            if module.attention_scaling != plain.attention_scaling:
                yield "the file's rope.scaling.attn_factor"


@around("transformers.modeling_utils.PreTrainedModel.save_pretrained")
def _save_transformer(save: Method, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not getattr(model, "_hf_peft_config_loaded", False):  # with an adapter, transformers saves nothing else
        _refuse_if_packed(model)
        _refuse_if_beyond_configuration(model)
    return save(model, *args, **kwargs)


@around("diffusers.models.modeling_utils.ModelMixin.save_pretrained")
@around("huggingface_hub.hub_mixin.ModelHubMixin.save_pretrained")
def _save_model(save: Method, model: object, *args: Any, **kwargs: Any) -> Any:
    _refuse_if_packed(model)
    return save(model, *args, **kwargs)


@around("diffusers.pipelines.pipeline_utils.DiffusionPipeline.save_pretrained")
def _save_pipeline(save: Method, pipeline: object, *args: Any, **kwargs: Any) -> Any:
    """Refuses before the first of the pipeline's models is written."""
    _refuse_if_packed(*vars(pipeline).values())
    return save(pipeline, *args, **kwargs)
