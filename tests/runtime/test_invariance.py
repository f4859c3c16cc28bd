import numpy as np
import pytest
from support import assert_close, assert_same_bits, matrix

import qgen
from qgen.codegen.cases import expert_ids, gaussian_tokens

pytestmark = pytest.mark.every_back_end


def sizes(device):
    """Rows, columns and batches."""
    return (2000, 8192, (4096, 700, 300, 129, 90, 40, 17, 5, 1)) if not device.is_emulated else (20, 4096, (70, 17, 1))


@pytest.mark.parametrize("name", ["Q4_K", "IQ2_XS"])
@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
def test_a_token_has_the_same_bits_in_any_batch_and_place(name, gated, any_device):
    rows, columns, batches = sizes(any_device)
    weights, values = matrix(name, rows, columns, any_device)
    x, options = gaussian_tokens(batches[0], columns), {"gate": weights} if gated else {}
    together = qgen.matmul(x, weights, batch_invariant=True, **options)
    if not gated:
        assert_close(together[-9:], x[-9:] @ values.T)
    for tokens in batches[1:]:
        chosen = np.random.default_rng(tokens).permutation(len(x))[:tokens]
        assert_same_bits(qgen.matmul(x[chosen], weights, batch_invariant=True, **options), together[chosen])


def test_the_same_with_experts(any_device):
    batches = sizes(any_device)[2]
    weights, _ = matrix("Q4_K", 40, 768, any_device, experts=5)
    x, ids = gaussian_tokens(batches[0], 768)[:, None], expert_ids(batches[0], 2, 5)
    together = qgen.matmul_experts(x, weights, ids, batch_invariant=True)
    for tokens in batches[1:]:
        chosen = np.random.default_rng(tokens).permutation(len(x))[:tokens]
        assert_same_bits(qgen.matmul_experts(x[chosen], weights, ids[chosen], batch_invariant=True), together[chosen])
