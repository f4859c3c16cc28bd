"""Keeps packed layers out of checkpoints, since `from_pretrained` would put random weights in their place."""

from typing import Any, NoReturn

from torch import nn

from qgen.codegen.errors import Error
from qgen.torch.packed import packed_in
from qgen.torch.patching import Method, around


def _refuse_if_packed(*parts: object) -> None:
    if any(isinstance(part, nn.Module) and packed_in(part) for part in parts):
        _refuse()


def _refuse(*_: object, **__: object) -> NoReturn:
    """A pickled model may hold this function, by its name, as its `save_pretrained`."""
    advice = "save the model's state_dict(), or only its PEFT adapter, or write a GGUF file with `qgen quantize`"
    raise Error(f"from_pretrained could not read packed layers back; {advice}")


@around("transformers.modeling_utils.PreTrainedModel.save_pretrained")
def _save_transformer(save: Method, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not getattr(model, "_hf_peft_config_loaded", False):  # with an adapter, transformers saves nothing else
        _refuse_if_packed(model)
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
