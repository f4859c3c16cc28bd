import numpy as np
import pytest
import torch
from models import changed_model, tiny_model

import qgen
from qgen.cli import main


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny_model(path := tmp_path_factory.mktemp("run") / "m.gguf", "qwen2", num_hidden_layers=1)
    return path


def run(path, prompt="the", *options):
    return main(["run", str(path), prompt, "--device", "cpu", *options])


def with_logits(path, values, keys=None):
    """A model whose logits are always these."""

    def edit(tensors):
        tensors["output.weight"], tensors["output.bias"] = 0 * tensors["output.weight"], np.float32(values)

    return changed_model(path, keys, edit)


def writing(path, token, keys=None):
    """A model that always writes this token."""
    tokens = qgen.read_gguf(path).metadata["tokenizer.ggml.tokens"]
    return with_logits(path, np.arange(300) == 299, {"tokenizer.ggml.tokens": [*tokens[:-1], token]} | (keys or {}))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('no \x1b]0;title\x07\nway') }}", r"no \x1b]0;title\x07 way"),
        ("{% if \x1b[2J %}", r"\x1b"),
        ("{{ 1 // 0 }}", "division"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_template_that_fails_gives_one_escaped_line(template, cause, model, capsys):
    assert run(path := changed_model(model, {"tokenizer.chat_template": template})) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "chat template" in line and cause in line and line.isprintable()
    assert run(path, "the", "--raw", "--max-tokens", "1") == 0


def test_a_prompt_that_is_not_utf_8_is_refused(model, capsys):
    assert run(model, b"caf\xe9".decode(errors="surrogateescape")) == 1
    assert capsys.readouterr().err == "qgen: the prompt is not UTF-8 text, from its character 4 on\n"


def test_generated_text_cannot_drive_the_terminal(model, capsys):
    assert run(writing(model, "\x1b[2J\r\x9b\t\u3000\u200d\n"), "the", "--max-tokens", "2") == 0
    assert capsys.readouterr().out == 2 * "\\x1b[2J\\r\\x9b\t\u3000\u200d\n" + "\n"


def test_a_stop_token_ends_the_text_and_is_not_printed(model, capsys):
    assert run(writing(model, "STOP", {"tokenizer.ggml.eot_token_id": 299})) == 0
    printed = capsys.readouterr()
    assert printed.out == "\n" and " 1 written" in printed.err


def test_a_temperature_samples_from_all_tokens(model, capsys):
    """The 50 likeliest tokens are printable ASCII up to "R", and the others are nearly as likely."""
    values = np.full(300, -99.0)
    values[3:53], values[53:97] = 0.01, 0
    torch.manual_seed(0)
    assert run(with_logits(model, values), "the", "--temperature", "1", "--max-tokens", "30") == 0
    assert max(capsys.readouterr().out) > "R"
