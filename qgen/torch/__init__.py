"""PyTorch layers and transformers models whose weights stay packed. Needs the extra [torch]."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from qgen.codegen.errors import MissingExtra

if not find_spec("torch") or not find_spec("transformers"):
    raise MissingExtra("this needs torch and transformers; install qgen with the extra [torch]")

# These modules wrap other libraries' methods.
from qgen.torch import adapters, generating, offloading, resizing, saving, sizes  # noqa: F401
from qgen.torch.diffusion import pack_gguf_layers
from qgen.torch.layers import Embedding, Experts, Linear
from qgen.torch.packed import Packed
from qgen.torch.swapping import quantize_model
from qgen.torch.unpacking import unpack_model

__all__ = [
    "Embedding",
    "Experts",
    "Linear",
    "Packed",
    "load_model",
    "load_tokenizer",
    "pack_gguf_layers",
    "quantize_model",
    "unpack_model",
]

if TYPE_CHECKING:
    from qgen.models.loading import load_model
    from qgen.models.tokenizing import load_tokenizer
else:
    _LOADERS = {"load_model": "qgen.models.loading", "load_tokenizer": "qgen.models.tokenizing"}

    def __getattr__(name: str) -> object:
        """`qgen.models` builds on the layers here, so its loaders are imported only when they are first used."""
        if name not in _LOADERS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LOADERS[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LOADERS]
