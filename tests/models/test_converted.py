"""Files that llama.cpp's own converter wrote give the logits of the models that they came from."""

import subprocess
import sys

import pytest
import torch
from models import llama_cpp_source, tiny_model

from qgen.torch import load_model, load_tokenizer

FAMILIES = "mixtral", "ministral3", "smollm3", "granite"
CONVERT_EACH = """
import runpy, sys
sys.path.insert(0, sys.argv[1])
converter = runpy.run_path(sys.argv[1] + "/convert_hf_to_gguf.py")
for folder in sys.argv[2:]:
    sys.argv[1:] = folder, "--outtype", "f32", "--outfile", folder + ".gguf"
    converter["main"]()
"""


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Each family's model and its file. One process converts them all, since its imports take most of the time."""
    source, folder, models = llama_cpp_source(), tmp_path_factory.mktemp("converted"), {}
    tokenizer = load_tokenizer(source / "models" / "ggml-vocab-gpt-2.gguf")  # one that the converter knows
    for arch in FAMILIES:
        sizes = {"vocab_size": len(tokenizer), "hidden_size": 64, "head_dim": 16, "intermediate_size": 96}
        models[arch] = tiny_model(folder / "unused.gguf", arch, **sizes)
        for part in (models[arch], tokenizer):
            part.save_pretrained(folder / arch)
    subprocess.run([sys.executable, "-c", CONVERT_EACH, source, *(folder / arch for arch in FAMILIES)], check=True)
    return {arch: (model, folder / f"{arch}.gguf") for arch, model in models.items()}


@pytest.mark.parametrize("arch", FAMILIES)
def test_the_logits_are_the_originals(arch, converted):
    (original, path), ids = converted[arch], torch.arange(3, 4000, 50)[None]
    loaded = load_model(path, "cpu")
    assert type(loaded) is type(original)
    torch.testing.assert_close(loaded(ids).logits, original(ids).logits, atol=1e-4, rtol=0)
