"""The model that `qgen compare` and `qgen fit` take, a GGUF file or a transformers model, and its layers' matrices."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from qgen.codegen.errors import Error
from qgen.codegen.format import Format
from qgen.convert.mixes import weight_matrices
from qgen.convert.sampling import Sampled
from qgen.gguf.file import GgufFile, read_gguf

if TYPE_CHECKING:
    from qgen.calibration.pretrained import Pretrained

MODEL_HELP = "a GGUF file, best in F16, BF16 or F32, or a transformers folder or hub name"


def file_named(name: str) -> GgufFile | None:
    """None if the name is for transformers to load."""
    path = Path(name)
    return read_gguf(path) if path.is_file() or (path.suffix.lower() == ".gguf" and not path.is_dir()) else None


def paths_of_model(name: str, file: GgufFile | None) -> list[Path]:
    return [*Path(name).glob("*")] if file is None else file.paths


def pretrained(name: str, device: str) -> "Pretrained":
    from qgen.calibration.pretrained import Pretrained

    return Pretrained(name, device)


def layers_of(model: "GgufFile | Pretrained") -> Sequence[Sampled]:
    """The weight matrices, without the embedding and the output."""
    if not isinstance(model, GgufFile):
        return model.matrices
    matrices = weight_matrices(model)
    return [tensor for tensor in matrices if tensor.name.startswith("blk.")] or matrices


def fitting(fmt: Format, tensors: Sequence[Sampled]) -> list[Sampled]:
    return [tensor for tensor in tensors if tensor.shape[-1] % fmt.block == 0]


def check_some_fit(fmt: Format, tensors: Sequence[Sampled], model_name: str) -> None:
    if not fitting(fmt, tensors):
        cause = f"{model_name} has no weight matrix whose columns are a multiple of {fmt.block}"
        columns = " or ".join(map(str, sorted({tensor.shape[-1] for tensor in tensors})))
        raise Error(f"{cause}; a format's block must divide {columns}" if tensors else cause)
