"""PyTorch layers and transformers models whose weights stay packed. Needs the extra [torch]."""

from importlib.util import find_spec

from qgen.codegen.errors import MissingExtra

if not find_spec("torch") or not find_spec("transformers"):
    raise MissingExtra("this needs torch and transformers; install qgen with the extra [torch]")

from qgen.torch.layers import Embedding, Experts, Linear
from qgen.torch.loading import load_model
from qgen.torch.packed import Packed
from qgen.torch.swapping import quantize_model
from qgen.torch.tokenizing import load_tokenizer

__all__ = ["Embedding", "Experts", "Linear", "Packed", "load_model", "load_tokenizer", "quantize_model"]
