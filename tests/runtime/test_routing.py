import ml_dtypes
import numpy as np
import pytest

import qgen
from qgen.codegen.cases import gaussian_tokens


@pytest.mark.parametrize("weighting", ["softmax", "softmax_of_chosen", "sigmoid"])
@pytest.mark.parametrize(
    ("tokens", "experts", "columns", "top_k"), [(1, 128, 2048, 8), (37, 61, 2312, 4), (5, 1, 8, 1)]
)
def test_the_highest_logits_choose_and_weigh(tokens, experts, columns, top_k, weighting, any_device):
    x, gains = 30 * gaussian_tokens(tokens, columns), 1 + gaussian_tokens(1, columns, 1)[0] / 4
    router = (gaussian_tokens(experts, columns, 2) / columns**0.5).astype(ml_dtypes.bfloat16)
    ids, mix = qgen.choose_experts(x, router, top_k, norm=gains, weighting=weighting, device=any_device)
    logits = (x / np.sqrt(np.square(x).mean(axis=1, keepdims=True)) * gains).astype(float) @ router.astype(float).T
    np.testing.assert_array_equal(ids, np.argsort(-logits)[:, :top_k])
    powers = np.exp(np.take_along_axis(logits, ids, axis=1))
    totals = {"softmax": np.exp(logits).sum(axis=1)[:, None], "sigmoid": 1 + powers}
    np.testing.assert_allclose(mix, powers / totals.get(weighting, powers.sum(axis=1)[:, None]), rtol=1e-4)


def test_ties_go_to_the_first_and_a_nan_spoils_only_its_token(device):
    x = np.ones((2, 3, 8), np.float16)
    x[1, 2, 0] = np.nan
    ids, mix = qgen.choose_experts(x, np.ones((6, 8), np.float32), 2, device=device)
    assert (ids == [0, 1]).all()
    np.testing.assert_allclose(mix.reshape(6, 2), [[0.5, 0.5]] * 5 + [[np.nan] * 2], rtol=1e-6)
    assert qgen.choose_experts(x[:0], np.ones((6, 8), np.float32), 2, device=device)[0].shape == (0, 3, 2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"top_k": 5}, "cannot choose 5 of 4"),
        ({"router": np.ones((4, 12), np.float32)}, "multiple of 8 columns"),
        ({"x": np.ones(16, np.float32)}, "8 columns, but x"),
        ({"norm": np.ones(4, np.float32)}, "norm must be"),
        ({"weighting": "max"}, "unknown weighting"),
    ],
)
def test_bad_arguments_are_refused(changes, cause):
    good = {"x": np.ones(8, np.float32), "router": np.ones((4, 8), np.float32), "top_k": 2}
    with pytest.raises(qgen.Error, match=cause):
        qgen.choose_experts(**good | changes, device="emulator")
