"""What only the shaders have to get right. lavapipe's subgroups are too small for a whole run of a large rotation."""

import numpy as np
import pytest
from checking import run_checks
from support import FLOAT_FORMATS, assert_close, gains_for, matrix, normed, spec_of, vulkan_or_skip

import qgen
from qgen.codegen.cases import gaussian_tokens
from qgen.codegen.targets.vulkan.target import VULKAN
from qgen.runtime.problem import Problem
from qgen.runtime.verify import checks

SMALL_FLOATS, TABLE, *_ = map(qgen.parse_format, FLOAT_FORMATS.values())
ROTATED = qgen.parse_format(spec_of("c - 4", "field c u3 per 1", "rotate hadamard 256"))


@pytest.mark.parametrize(("width", "tokens"), [(1, 27), (4, 3), (8, 1)])
def test_each_width_of_a_table_with_an_offset(width, tokens):
    table = f"table t[n < 32, j < {width}] = ((n * 7 + j * 5) % 32 - 15) / 9"
    fmt = qgen.parse_format(spec_of("t[c]", table, f"field c u5 per {width}", "field m f16 per 16", "offset m"))
    assert VULKAN.lower(fmt).strategy.table.entry_bytes == max(4, 2 * width)
    weights, values = matrix(fmt, 40, 512, vulkan_or_skip())
    checks.product_error(weights, values, gaussian_tokens(27, 512), tokens)


def test_float_levels_keep_the_promises_of_same_bits():
    run_checks(SMALL_FLOATS, vulkan_or_skip(), ["dequantize", "batches", "invariance"])
    run_checks(SMALL_FLOATS, vulkan_or_skip("dots"), ["invariance", "experts"])


def test_a_rotation_that_spans_subgroups():
    run_checks(ROTATED, vulkan_or_skip(), ["dequantize", "look_up"])
    weights, values = matrix(ROTATED, 40, 768, vulkan_or_skip())
    for tokens in (1, 8, 27):
        checks.product_error(weights, values, gaussian_tokens(27, 768), tokens)


@pytest.mark.parametrize("tokens", [8, 27])
def test_segments_that_need_their_tokens_in_other_forms_after_a_norm(tokens):
    device, formats = vulkan_or_skip(), (SMALL_FLOATS, ROTATED, TABLE, SMALL_FLOATS)
    weights, values = zip(*(matrix(fmt, 40, 768, device, seed=n) for n, fmt in enumerate(formats)), strict=True)
    x, gains = gaussian_tokens(tokens, 768), gains_for(768)
    for part, own, fmt in zip(np.split(qgen.matmul(x, weights, norm=gains), 4, axis=1), values, formats, strict=True):
        assert_close(part, normed(x, gains) @ own.T, 2e-4 if device.plan(Problem(fmt, 40, 768, tokens)).int8 else 1e-5)
