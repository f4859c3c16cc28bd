"""What vLLM is told about qgen. The rest is imported only for a model that asks for qgen."""

from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

import torch
import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from qgen.vllm import NAME

_OLDEST_CAPABILITY = 75


@register_quantization_config(NAME)
class Quantization(QuantizationConfig):
    """Each tensor of the file names its own format. But vLLM must know ahead which layers' experts have none."""

    def __init__(self, dense_experts: Collection[int]) -> None:
        super().__init__()
        self.dense_experts = dense_experts

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return _OLDEST_CAPABILITY

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Quantization":
        return cls(config["dense_experts"])

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from qgen.vllm.methods import method_for

        return method_for(layer, prefix, self.dense_experts)


@register_model_loader(NAME)
class Loader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        """The file was fetched when its folder was written."""

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        from qgen.vllm.loading import fill

        fill(model, model_config)

    def load_model(self, vllm_config: Any, *more: Any, **options: Any) -> Any:
        from qgen.vllm.compiling import compile_ahead

        model = super().load_model(vllm_config, *more, **options)
        compile_ahead(model, vllm_config)
        return model


def _with_folder(create: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM looks for a config.json before it asks any plug-in, so the arguments must name a folder by then."""

    @wraps(create)
    def wrapped(arguments: Any, *more: Any, **options: Any) -> Any:
        if arguments.quantization == NAME:
            from qgen.vllm.folder import point_at_folder

            point_at_folder(arguments, vllm.__version_tuple__[:2])
        return create(arguments, *more, **options)

    return wrapped


EngineArgs.create_engine_config = _with_folder(EngineArgs.create_engine_config)
EngineArgs.create_model_config = _with_folder(EngineArgs.create_model_config)
