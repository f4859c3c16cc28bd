"""The side scales that a converted model gets, for formats that have no scale of their own."""

import math
import re
from functools import cached_property, lru_cache

import numpy as np
from gguf import GGMLQuantizationType as TypeId
from gguf import Keys

from qgen.codegen.errors import Error
from qgen.codegen.format import Format, built_in_data, load_format
from qgen.codegen.language.expressions import Array
from qgen.codegen.scaled import with_row_factor
from qgen.convert.rules import architecture, count_of
from qgen.convert.slabs import row_runs
from qgen.gguf.file import GgufFile, Tensor
from qgen.gguf.writer import Entry

_DATA = "mixes/side_scales.toml"
_ROLE = re.compile(r"(?:blk\.(?P<layer>[0-9]{1,9})\.)?(?P<role>.*)\.weight")
_LEAST_FACTOR = 2.0**-100  # which a matrix of zeros would otherwise fall below


def needs_side_scale(fmt: object) -> bool:
    return isinstance(fmt, Format) and _listed_as(fmt) is not None


def can_have_side_scale(model: GgufFile, tensor: Tensor) -> bool:
    """Whether llama.cpp applies one to the tensor, and its name does not stand for something else already."""
    data, match, name = built_in_data(_DATA), _ROLE.fullmatch(tensor.name), _name_for(tensor)
    if not match or (name in model and name not in model[tensor.name].sides):
        return False
    layers, drafts = (count_of(model, key) for key in (Keys.LLM.BLOCK_COUNT, Keys.LLM.NEXTN_PREDICT_LAYERS))
    if drafts and match["layer"] and int(match["layer"]) >= layers - drafts:
        return False
    roles = {2: data["matrices"], 3: data["stacks"]}.get(len(tensor.shape), ())
    return match["role"] in roles and match["role"] not in data["ignored"].get(architecture(model), ())


def format_for_the_others() -> Format:
    return load_format(built_in_data(_DATA)["others"])


def standing_alone(fmt: Format) -> Format:
    """Outside a file, a factor in each row takes the place of the side scale."""
    return with_row_factor(listed) if (listed := _listed_as(fmt)) else fmt


class SideScale:
    """The one that a tensor gets in a format. It replaces any that the model has for it, and includes that."""

    def __init__(self, model: GgufFile, tensor: Tensor, fmt: Format) -> None:
        name, self._tensor, self._format = _name_for(tensor), tensor.unscaled, fmt
        matrices = math.prod(tensor.shape[:-2])
        self.entry, self._older = Entry(name, (matrices,), TypeId.F32, 4 * matrices), model.get(name)

    @cached_property
    def factors(self) -> Array:
        """What each matrix is divided by, so that its largest weight becomes the largest level. This reads them all."""
        tensor, levels = self._tensor, self._format.codebook.levels
        peaks = np.concatenate(
            [np.abs(tensor.rows(run), dtype=np.float64).max(axis=1) for run in row_runs(tensor.shape)]
        )
        if not (peaks <= np.finfo(np.float32).max).all():
            raise Error(f"tensor {tensor.name}: the weights hold a NaN or an infinity")
        sizes = peaks.reshape(-1, tensor.shape[-2]).max(axis=1) / np.abs(levels[np.isfinite(levels)]).max()
        return np.where(sizes, np.maximum(sizes, _LEAST_FACTOR), 1).astype(np.float32)

    def of_rows(self, run: slice) -> Array:
        """The factors as [rows, 1], for some rows of all its matrices."""
        return self.factors[np.arange(run.start, run.stop) // self._tensor.shape[-2], None]

    def stored(self) -> Array:
        return self.factors * self._older.dequantize().ravel() if self._older else self.factors


@lru_cache(maxsize=64)
def _listed_as(fmt: Format) -> Format | None:
    """The format that means the same, among those that get a side scale."""
    return next(filter(fmt.means_the_same, map(load_format, built_in_data(_DATA)["formats"])), None)


def _name_for(tensor: Tensor) -> str:
    return f"{tensor.name.removesuffix('weight')}scale"
