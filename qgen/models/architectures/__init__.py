"""The families of models that qgen loads. One record holds all that is particular to a family."""

from gguf import Keys

from qgen.codegen.errors import Error
from qgen.gguf.file import GgufFile
from qgen.models.architectures import deepseek, gemma, glm, gpt, llama, phi, qwen
from qgen.models.architectures.record import EXPERT_ROLES, Architecture, Setting
from qgen.models.metadata import Metadata

__all__ = ["ARCHITECTURES", "BY_MODEL_TYPE", "EXPERT_ROLES", "Architecture", "Setting", "architecture_of"]

ARCHITECTURES: tuple[Architecture, ...] = tuple(
    family for group in (llama, qwen, gemma, phi, gpt, deepseek, glm) for family in group.FAMILIES
)
# transformers has a class of its own for Mistral's older models, which `quantize_model` may be given.
BY_MODEL_TYPE = {family.model_type: family for family in ARCHITECTURES} | {"mistral": llama.LLAMA}


def architecture_of(file: GgufFile) -> Architecture:
    """Of the records with the file's name, the last one that fits it."""
    name = Metadata(file).get(Keys.General.ARCHITECTURE, str)
    named = [family for family in ARCHITECTURES if family.name == name]
    if not named:
        names = ", ".join(dict.fromkeys(family.name for family in ARCHITECTURES))
        raise Error(f"{file.paths[0]} has the architecture {name!r}; qgen loads {names}")
    return [family for family in named if family.fits(Metadata(file, f"{name}."))][-1]
