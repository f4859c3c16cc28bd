"""The cases that `qgen check` runs, for every file in formats/ and for formats that a user might write."""

import numpy as np
import pytest
from checking import STORAGE, run_checks, run_in_turn
from support import (
    IN_EVERY_SHADER,
    MY3,
    UNLIKE,
    UNLIKE_ON_VULKAN,
    every_format,
    format_from,
    is_lavapipe,
    unlike_formats,
)

import qgen
from qgen.codegen.lowering import decoder
from qgen.runtime.devices import open_device
from qgen.runtime.verify import checks
from qgen.runtime.verify.checks import CHECKS

pytestmark = pytest.mark.every_back_end

FAR_LEVELS = """
    format FAR
    block 32
    field d f16
    field m f32
    field code u3 per 1
    scale d
    offset m
    level 120 + code
"""
USERS_FORMATS = {
    "a row scale and a variant": MY3,
    "a block of 96 with an offset": """
        format int
        block 96
        field class f16 per 48
        field float f16
        field threadIdx i3 per 1
        scale class
        offset float
        level threadIdx
    """,
    "levels far from zero, which an offset brings back": FAR_LEVELS,
    "negative levels in groups of 16, with an offset": FAR_LEVELS.replace("120 + code", "code - 128").replace(
        "32", "16"
    ),
    "two clusters of levels, with an offset": FAR_LEVELS.replace("120 + code", "code + 230*side - 118\nfield side u1"),
    "a block of 512 with a computed grid": """
        format WIDE
        block 512
        table grid[n < 64, j < 2] = 5 + 9*(n // 8**j % 8)
        field r f32 per row
        field e u3 per 64
        field index u6 per 2
        field sign u1 per 1
        scale r * pow2(e - 7)
        level grid[index]
        signs bits sign
    """,
}


@every_format
def test_built_in_format(fmt, device):
    if fmt.name in (IN_EVERY_SHADER if is_lavapipe(device) else UNLIKE):
        run_checks(fmt, device)
    elif is_lavapipe(device) and fmt.name in UNLIKE_ON_VULKAN:
        run_checks(fmt, device, (*STORAGE, "levels", "offsets", "experts"))
    else:
        run_in_turn(fmt, device)


@unlike_formats
@pytest.mark.parametrize("any_device", ["emulator/sm_75", "vulkan:0/dots"], indirect=True)
def test_the_portable_kernels(fmt, any_device):
    is_brief = is_lavapipe(any_device) and fmt.name not in IN_EVERY_SHADER
    run_checks(fmt, any_device, ("levels", "offsets") if is_brief else CHECKS)


@pytest.mark.gpu
@pytest.mark.parametrize("any_device", ["cuda/sm_75", "cuda/sm_80"], indirect=True)
@every_format
def test_older_architectures_as_ptx(fmt, any_device):
    run_checks(fmt, any_device)


@pytest.mark.parametrize("text", USERS_FORMATS.values(), ids=USERS_FORMATS)
def test_a_users_format(text, tmp_path, device):
    fmt = format_from(text, tmp_path)
    if text is MY3:
        run_checks(fmt, device)
    else:
        run_in_turn(fmt, device)
        CHECKS["offsets"](fmt, device)


@pytest.mark.parametrize("device", ["emulator"], indirect=True)
@pytest.mark.parametrize(
    ("levels", "is_halved"),
    [
        ("-127, -90, -61, -40, -25, -12, -3, -1, 1, 2, 9, 21, 44, 70, 101, 127", True),
        ("90, 71, 55, 40, 28, 17, 9, 3, -2, -9, -20, -33, -50, -72, -99, -120", True),
        ("100, -100, 7, -7, 50, -50, 0, 127, -128, 20, -20, 80, -80, 3, 33, -33", False),
    ],
    ids=["the whole range", "falling", "in no order"],
)
def test_tables_of_16_levels(levels, is_halved, tmp_path, device):
    text = f"format T\nblock 32\ntable t = [{levels}]\nfield d f16\nfield code u4 per 1\nscale d\nlevel t[code]"
    fmt = format_from(text, tmp_path)
    assert ("halves" in device.target.lower(fmt).strategy.title) == is_halved
    run_checks(fmt, device, ("dequantize", "levels"))


def test_a_byte_table_that_is_too_large_for_shared_memory(tmp_path, device):
    np.savetxt(tmp_path / "grid.txt", np.random.default_rng(0).integers(-100, 100, (8192, 8)), "%d")
    text = (
        'format BIG\nblock 64\ntable grid = "grid.txt"\nfield d f16\nfield index u13 per 8\nscale d\nlevel grid[index]'
    )
    fmt = format_from(text, tmp_path)
    assert device.target.lower(fmt).strategy.title.endswith(" in global memory")
    run_checks(fmt, device, (*STORAGE, "levels") if is_lavapipe(device) else CHECKS)


def test_the_check_of_offsets_fails_if_the_f16_kernel_lets_them_cancel(tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "_offset_cancels", lambda spec: False)
    with pytest.raises(checks.Mismatch, match="at 27 tokens"):
        CHECKS["offsets"](format_from(FAR_LEVELS.replace("FAR", "UNMOVED"), tmp_path), open_device("emulator"))


@pytest.mark.parametrize("name", ["dequantize", "look_up", "levels", "products", "invariance", "experts"])
def test_a_check_fails_if_the_kernels_decode_other_levels(name, tmp_path, monkeypatch):
    fmt, wrong = format_from(MY3, tmp_path), format_from(MY3.replace("-63", "-53"), tmp_path)
    monkeypatch.setattr(checks, "Weights", lambda _, packed, device: qgen.Weights(wrong, packed, device))
    with pytest.raises(checks.Mismatch):
        CHECKS[name](fmt, open_device("emulator"))


def test_a_result_that_is_not_finite_meets_no_bar():
    assert not checks.nmse(np.array([np.nan]), np.ones(1)) < 1
