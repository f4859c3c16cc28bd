"""Converts a model with a caller's own encoder in the place of the quantizer."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from qgen.codegen.codec.rows import columns_of
from qgen.codegen.errors import Error
from qgen.codegen.format import Format, as_built_in
from qgen.codegen.language.expressions import Array
from qgen.convert.model import Outcome, convert_model, plan_conversion, relative_error
from qgen.convert.recipe import recipe
from qgen.convert.slabs import row_runs
from qgen.gguf.file import read_gguf
from qgen.outputs import check_safe

Encoder = Callable[[str, Array], Array]


def encode_gguf(
    source: str | os.PathLike[str],
    path: str | os.PathLike[str],
    format: Format,
    encoder: Encoder,
    *,
    pure: bool = False,
    overwrite: bool = False,
) -> dict[str, float]:
    """Does what `qgen quantize --format` does, but `encoder(name, weights)` packs each tensor that gets the format.

    The result has the relative error of each of those tensors, by name.
    """
    if not isinstance(format, Format) or not callable(encoder):
        raise Error("give a format from load_format or parse_format, and then a function encoder(name, weights)")
    model = read_gguf(source)
    check_safe([Path(path)], model.paths, overwrite, "overwrite=True")
    conversion = plan_conversion(model, recipe(model, format, pure=pure), {})
    own = [outcome for outcome in conversion.outcomes if outcome.step.target is as_built_in(format)]
    if not own:
        need = f"it needs a multiple of {format.block} columns, and to be in another format so far"
        raise Error(f"no matrix of {source} would be encoded as {format.name}: {need}")
    for outcome in own:
        outcome.encode = partial(_encoded, outcome, format, encoder)
    # One thread, because a worker would run the caller's script again.
    convert_model(conversion, Path(path), overwrite=overwrite, threads=1)
    return {outcome.entry.name: relative_error([outcome]) for outcome in own}


def _encoded(outcome: Outcome, fmt: Format, encoder: Encoder) -> Array:
    """Calls the encoder, checks what it returns, and measures the error."""
    tensor, side_scale = outcome.step.tensor, outcome.step.side_scale
    weights = tensor.dequantize()
    if side_scale:
        weights /= side_scale.factors.reshape(*tensor.shape[:-2], 1, 1)
    packed = encoder(tensor.name, weights)
    try:
        columns = columns_of(fmt, packed)
    except Error as error:
        raise Error(f"the encoder's result for {tensor.name}: {error}") from None
    if (shape := (*packed.shape[:-1], columns)) != tensor.shape:
        raise Error(f"the encoder's result for {tensor.name} has weights of the shape {shape}, not {tensor.shape}")
    rows = packed.reshape(-1, packed.shape[-1])
    for run in row_runs(tensor.shape):
        exact, stored = tensor.rows(run).astype(np.float64), fmt.dequantize(rows[run])
        if not np.isfinite(stored).all():
            raise Error(f"the encoder's result for {tensor.name} holds a NaN or an infinity")
        stored *= side_scale.of_rows(run) if side_scale else 1
        outcome.squared_error += float(np.square(stored - exact).sum())
        outcome.energy += float(np.square(exact).sum())
    return np.ascontiguousarray(rows)
