import numpy as np
import pytest
from support import assert_close, assert_same_bits, matrix

import qgen
from qgen.codegen.cases import expert_ids, gaussian_tokens
from qgen.runtime import operations

pytestmark = pytest.mark.every_back_end

EACH_KERNEL = (1, 7, 60)  # tokens, with 2 of 4 experts each


def exact(x, values, ids):
    return np.take_along_axis(np.einsum("tkc,erc->tker", x, values), ids[..., None, None], axis=2)[:, :, 0]


def test_a_token_can_name_an_expert_twice(any_device):
    weights, values = matrix("Q4_0", 70, 256, any_device, experts=4)
    x, ids = gaussian_tokens(1, 256)[:, None], np.array([[2, 2]])
    y = qgen.matmul_experts(x, weights, ids)
    assert_close(y, exact(x, values, ids))
    assert_same_bits(y[:, 0], y[:, 1])


@pytest.mark.parametrize("tokens", EACH_KERNEL)
def test_each_slot_can_have_its_own_input(tokens, any_device):
    weights, values = matrix("Q4_0", 70, 288, any_device, experts=4)
    x, ids = gaussian_tokens(2 * tokens, 288).reshape(tokens, 2, 288), expert_ids(tokens, 2, 4)
    y = qgen.matmul_experts(x, weights, ids)
    assert_close(y, exact(x, values, ids))
    assert_same_bits(qgen.matmul_experts(x[None], weights, ids[None]), y[None])


@pytest.mark.parametrize("tokens", EACH_KERNEL)
@pytest.mark.parametrize("bad", [-1, 4, -2, 1 << 32])
def test_an_id_that_names_no_expert(tokens, bad, any_device, monkeypatch):
    weights, _ = matrix("Q4_0", 70, 256, any_device, experts=4)
    x, ids, bias = gaussian_tokens(tokens, 256)[:, None], expert_ids(tokens, 2, 4), gaussian_tokens(4, 70)
    expected = qgen.matmul_experts(x, weights, ids, bias=bias)
    ids[-1, 0], expected[-1, 0] = bad, 0 if bad == -1 else np.nan
    if bad != -1:
        with pytest.raises(qgen.Error, match=f"the id {bad} names no expert: there are 4"):
            qgen.matmul_experts(x, weights, ids)
        monkeypatch.setattr(operations, "checked_ids", lambda ids, *_: ids)  # as for ids that are on the GPU
    np.testing.assert_array_equal(qgen.matmul_experts(x, weights, ids, bias=bias), expected)
    assert not qgen.matmul_experts(x, weights, np.full_like(ids, -1)).any()


def test_lopsided_experts(any_device):
    weights, values = matrix("Q4_0", 130, 4096, any_device, experts=4)
    x, ids = gaussian_tokens(34, 4096)[:, None], np.insert(np.zeros(33, int), 20, 2)[:, None]
    assert_close(qgen.matmul_experts(x, weights, ids), exact(x, values, ids))


def test_more_experts_than_a_warp_has_lanes(any_device):
    weights, values = matrix("Q4_0", 16, 32, any_device, experts=67)
    x, ids = gaussian_tokens(40, 32)[:, None], expert_ids(40, 3, 67)
    assert_close(qgen.matmul_experts(x, weights, ids), exact(x, values, ids))


@pytest.mark.parametrize(
    "any_device",
    ["vulkan:0", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda/sm_75", "cuda/sm_80"))],
    indirect=True,
)
def test_more_slots_than_a_grid_dimension_holds(any_device, monkeypatch):
    tokens = 512 if any_device.is_emulated else 8192
    if any_device.is_emulated:  # lavapipe is slow, so it gets a lower limit
        monkeypatch.setattr("qgen.runtime.vulkan.commands._MOST_WORKGROUPS", 8 * tokens - 1)
    weights, values = matrix("Q4_0", 32, 256, any_device, experts=8)
    x, ids = gaussian_tokens(tokens, 256)[:, None], np.random.default_rng(0).random((tokens, 8)).argsort()
    assert_close(qgen.matmul_experts(x, weights, ids), exact(x, values, ids))


def test_no_tokens():
    weights, _ = matrix("Q4_0", 16, 32, "emulator", experts=2)
    assert qgen.matmul_experts(np.zeros((0, 1, 32), np.float32), weights, np.zeros((0, 2), int)).shape == (0, 2, 16)


def test_bad_arguments_are_refused():
    weights, _ = matrix("Q4_0", 16, 32, "emulator", experts=4)
    x, ids = np.zeros((5, 1, 32), np.float32), np.zeros((5, 3), int)
    for call, cause in [
        (lambda: qgen.matmul_experts(x[:, 0], weights, ids), r"not \[5, 32\] and \[5, 3\]"),
        (lambda: qgen.matmul_experts(x.repeat(2, 1), weights, ids), "1 or k"),
        (lambda: qgen.matmul_experts(x, weights, ids.astype(np.float32)), "int32 or int64, not float32"),
        (lambda: qgen.matmul_experts(x, matrix("Q4_0", 16, 32, "emulator")[0], ids), r"\[experts, rows, columns\]"),
        (lambda: qgen.matmul(x, weights), r"\[rows, columns\], not \[4, 16, 32\]"),
    ]:
        with pytest.raises(qgen.Error, match=cause):
            call()


def test_a_run_of_one_experts_rows_is_decoded(device):
    weights, values = matrix("IQ4_KS", 40, 512, device, experts=3)  # each row has a scale of its own
    found = np.empty((21, 512), np.float32)
    with device:
        target = device.allocate(found.nbytes)
        launcher, rows = weights.decoding(2, range(16, 37), "float32")
        struct, launch = launcher.for_matrix(rows, stream=0)
        struct.y = target.pointer
        launch()
        device.download(target.pointer, found)
    np.testing.assert_array_equal(found, values[2, 16:37])
