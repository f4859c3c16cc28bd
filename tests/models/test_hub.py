"""Models by their names on the hub, which is a mock on the loopback address."""

from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from mock_hub import serving
from models import tiny_model, write_model

import qgen.torch
from qgen.models.hub import open_model

NAMES = "m-Q4_K_M", "m.q4_k_s", "m-Q2_K", "m-Q2_K_L", "m-BF16", "m-F16", "mmproj-F16", "m-Q6_K", "m-UD-Q6_K", "m[1]"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Each small model's tensor is called as its file is. Q2_K is there both whole and split."""
    folder = tmp_path_factory.mktemp("repo")
    for name in NAMES:
        write_model(folder / f"{name}.gguf", {name: np.ones(2, np.float32)})
    (folder / "Q8_0").mkdir()
    write_model(folder / "Q8_0" / "m-Q8_0.gguf", dict.fromkeys("ab", np.ones(2, np.float32)), split_max_tensors=1)
    write_model(folder / "m-Q2_K.gguf", dict.fromkeys("ab", np.ones(2, np.float32)), split_max_tensors=1)
    tiny_model(folder / "tiny-F32.gguf", "qwen2", num_hidden_layers=1)
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.gguf")} | {"README.md": b"#"}


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    with serving(files) as server:
        settings = {"ENDPOINT": server.address, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = server.address + "/{repo_id}/resolve/{revision}/{filename}"
        settings |= {"HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.chdir(tmp_path)
        yield server


@pytest.mark.parametrize(
    ("ending", "name"),
    [
        *((":Q4_K_M", "m-Q4_K_M"), (":Q4_K_S", "m.q4_k_s"), (":q2_k", "m-Q2_K"), (":F16", "m-F16")),
        *((":UD-Q6_K", "m-UD-Q6_K"), ("/m-Q6_K.gguf", "m-Q6_K"), ("/m[1].gguf", "m[1]")),
    ],
)
def test_only_the_named_file_is_fetched_and_only_once(ending, name, hub):
    assert [*open_model("owner/repo" + ending), *open_model("owner/repo" + ending)] == [name, name]
    assert hub.fetched == [f"{name}.gguf"]


@pytest.mark.parametrize("ending", [":Q8_0", "/Q8_0/m-Q8_0-00002-of-00002.gguf", "/m-Q2_K-00001-of-00002.gguf"])
def test_all_parts_of_a_split_model_are_fetched(ending, hub):
    assert list(open_model("owner/repo" + ending)) == ["a", "b"]
    assert len(hub.fetched) == 2


@pytest.mark.parametrize("is_switched_off", [False, True])
def test_a_fetched_model_opens_without_the_hub(is_switched_off, hub, monkeypatch):
    open_model("owner/repo:Q8_0")
    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_switched_off)
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the library's tries
    assert list(open_model("owner/repo:Q8_0")) == ["a", "b"]
    for name in ("owner/repo:F16", "owner/other:F16"):
        with pytest.raises(qgen.Error, match="could not be fetched"):
            open_model(name)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (
            "owner/repo:Q6_K",
            r"2 files that match Q6_K; name one of these as owner/repo/FILE:\s+m-Q6_K.gguf\s+m-UD-Q6_K.gguf$",
        ),
        ("owner/repo:Q3_K", r"(?s)no files that match Q3_K.*m-Q4_K_M.gguf"),
        ("owner/repo/m.gguf", "no files that match m.gguf"),
        ("owner/absent:Q6_K", r"(?s)is no file here.*Repository Not Found"),
        ("owner/a--b:Q6_K", "is no file here"),
    ],
)
def test_a_name_that_fits_no_single_model_is_refused(name, cause, hub):
    with pytest.raises(qgen.Error, match=cause):
        open_model(name)
    assert not hub.fetched


def test_paths_come_before_the_hub(hub):
    for name in (Path("owner/repo/m-F16.gguf"), "./owner/repo/m-F16.gguf"):
        with pytest.raises(qgen.Error, match="No such file"):
            open_model(name)
    Path("owner/repo").mkdir(parents=True)
    with pytest.raises(qgen.Error, match="No such file"):
        open_model("owner/repo/m-F16.gguf")
    write_model(Path("owner/repo:F16"), {"mine": np.ones(2, np.float32)})
    assert list(open_model("owner/repo:F16")) == ["mine"]


def test_the_loaders_and_the_command_take_a_name(hub, run, files):
    Path("m.gguf").write_bytes(files["tiny-F32.gguf"])
    ids = qgen.torch.load_tokenizer("owner/repo:F32")("the", return_tensors="pt").input_ids
    fetched, local = (qgen.torch.load_model(name, "cpu")(ids).logits for name in ("owner/repo:F32", "m.gguf"))
    assert torch.equal(fetched, local)
    assert "2 written" in run("run", "owner/repo/tiny-F32.gguf", "the", "--max-tokens", 2, "--device", "cpu")
