"""Takes each tensor's type from another file of the same model."""

from gguf import GGMLQuantizationType as TypeId
from gguf import Keys

from qgen.codegen.errors import Error
from qgen.codegen.format import Format, format_with_id
from qgen.convert.mixes import Assignment, weight_matrices
from qgen.convert.rules import architecture
from qgen.gguf.file import GgufFile


def types_like(model: GgufFile, other: GgufFile) -> Assignment:
    """Both files must have the same weight matrices. Another tensor that `other` lacks stays as it is."""
    if difference := _difference(model, other):
        raise Error(f"{other.paths[0]} is another model than {model.paths[0]}: {difference}")
    names = [name for name, tensor in model.items() if name in other and tensor.holds_floats and all(tensor.shape)]
    file_type = other.metadata.get(Keys.General.FILE_TYPE)
    is_valid = type(file_type) is int and 0 <= file_type < 1 << 32
    return Assignment({name: _type_in(other, name) for name in names}, {}, file_type if is_valid else None)


def _difference(model: GgufFile, other: GgufFile) -> str | None:
    if architecture(other) != architecture(model):
        return f"its architecture is {architecture(other):.80}, not {architecture(model):.80}"
    for name, tensor in model.items():
        if name in other and other[name].shape != tensor.shape:
            theirs, ours = (" x ".join(map(str, file[name].shape)) for file in (other, model))
            return f"its tensor {name} is {theirs}, not {ours}"
    if missing := [tensor.name for tensor in weight_matrices(model) if tensor.name not in other]:
        return f"it lacks the tensor {missing[0]}"
    if extra := [tensor.name for tensor in weight_matrices(other) if tensor.name not in model]:
        return f"it also has the tensor {extra[0]}"
    return None


def _type_in(other: GgufFile, name: str) -> Format | TypeId:
    tensor = other[name].unscaled
    if not tensor.holds_floats:
        raise Error(f"{other.paths[0]} gives {name} a type that qgen cannot convert it to: {tensor.type_name}")
    return tensor.format or format_with_id(tensor.type_id) or TypeId(tensor.type_id)
