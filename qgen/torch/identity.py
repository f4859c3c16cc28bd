"""How a state dict names a format: JSON, in a tensor of bytes so that safetensors can hold it."""

import json

import torch
from torch import Tensor

from qgen.codegen.errors import Error
from qgen.codegen.format import Format, format_from_source, format_names, is_built_in, load_format
from qgen.codegen.language.spec import Source

VERSION = 1


def identity_of(fmt: Format) -> Tensor:
    """A built-in format goes by its name, and any other brings its source."""
    source = {} if is_built_in(fmt) else {"spec": fmt.source.text, "tables": dict(fmt.source.tables)}
    text = json.dumps({"version": VERSION, "name": fmt.name} | source)
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def format_of(identity: Tensor) -> Format:
    try:
        stored = json.loads(identity.cpu().numpy().tobytes())
        if stored["version"] != VERSION:
            raise Error(f"its format is stored in version {stored['version']}, and this qgen reads version {VERSION}")
        if "spec" in stored:
            return format_from_source(Source(stored["spec"], tuple(stored["tables"].items())), stored["name"])
        if stored["name"] not in format_names():
            raise Error(f"its format, {stored['name']}, is not built into this qgen")
        return load_format(stored["name"])
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise Error("the description of its format is damaged") from None
