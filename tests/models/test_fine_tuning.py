"""Follows docs/lora.md to its end, on a tiny model with a vocabulary that llama.cpp's converter knows."""

import re
import shlex
import subprocess
import sys

import pytest
import torch
from models import changed_model, llama_cpp, llama_cpp_source, tiny_model
from support import ROOT

import qgen
from qgen.cli import main

pytest.importorskip("peft")


def test_llama_cpp_writes_the_sentence_that_the_adapter_learnt(tmp_path, monkeypatch):
    source, page = llama_cpp_source(), (ROOT / "docs" / "lora.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    metadata = qgen.read_gguf(source / "models" / "ggml-vocab-gpt-2.gguf").metadata
    vocabulary = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    tiny_model(tmp_path / "tiny.gguf", "llama", vocab_size=50257, num_hidden_layers=1, tie_word_embeddings=True)
    llama_cpp("llama-quantize", changed_model(tmp_path / "tiny.gguf", vocabulary), "model.gguf", "Q8_0")

    torch.manual_seed(0)
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)).replace('"cuda"', '"cpu"'), {})
    convert, quantize, complete = map(shlex.split, re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].splitlines())
    subprocess.run([sys.executable, source / convert[1], *convert[2:]], check=True, capture_output=True)
    assert main(quantize[1:]) == 0
    assert "day is purple walrus." in llama_cpp(*complete)
