from functools import partial

import pytest
from filelock import FileLock
from support import open_or_skip

from qgen.cli import main


@pytest.fixture(scope="session")
def converted(tmp_path_factory, worker_id):
    """Gives the file of one of `families.CASES`, in float32 or in a format. All workers share the files."""
    from families import convert_all

    folder = tmp_path_factory.getbasetemp()
    folder = (folder if worker_id == "master" else folder.parent) / "converted"
    folder.mkdir(exist_ok=True)

    def file_of(case, format=None):
        plain, quantized = folder / f"{case}.gguf", folder / f"{case}-{format}.gguf"
        with FileLock(folder / "lock"):
            if not (folder / "mixtral").exists():  # so that it is tried once
                convert_all(folder)
            if format and not quantized.exists():
                assert main(["quantize", str(plain), str(quantized), "--format", format, "--threads", "1"]) == 0
        return quantized if format else plain

    return file_of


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
