from functools import partial

import pytest
from support import open_or_skip


@pytest.fixture
def build(request, monkeypatch):
    """`packed_and_dense`, with the step on the test's device."""
    from generating import Emulated, packed_and_dense, places

    name = "any_device" if "any_device" in request.fixturenames else "device"
    backend = request.getfixturevalue(name) if name in request.fixturenames else open_or_skip("cuda")
    if backend.is_emulated:
        monkeypatch.setattr(places, "place_of", lambda _: Emulated(backend))
    monkeypatch.setattr(places, "open_cuda_backend", lambda _: backend)
    return partial(packed_and_dense, backend)
