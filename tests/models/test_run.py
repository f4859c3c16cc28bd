import io
import sys
from signal import SIGINT, SIGTERM, default_int_handler, raise_signal, signal
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch
from generating import padded
from models import changed_model, tiny_model
from tokenizers import decoders

import qgen
from qgen.cli import main
from qgen.models.conversation import Answer, Writer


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


def test_only_the_sampling_that_was_asked_for_applies(model, capsys):
    """The tokens 3 to 5 are "!", a quote and "#". They have the probabilities 0.4, 0.35 and 0.25."""
    values = np.full(300, -99.0)
    values[3:6] = np.log([0.4, 0.35, 0.25])
    path = with_logits(model, values)

    def written(*options, seed=1):
        assert run(path, "the", "--max-tokens", "30", "--seed", str(seed), *options) == 0
        return capsys.readouterr().out.strip()

    assert set(written()) == set(written("--top-p", "0.3")) == {"!"}
    assert set(written("--top-k", "2")) == set(written("--top-p", "0.7")) == {"!", '"'}
    assert written("--top-k", "0") == written("--temperature", "1") != written("--temperature", "1", seed=2)


@pytest.mark.parametrize("option", ["--top-p=0", "--top-p=nan", "--top-k=-1", "--seed=-1", "--system=\udce9"])
def test_a_bad_option_is_refused(option, model, capsys):
    assert run(model, "the", option) == 1
    assert option[2:5] in capsys.readouterr().err


def test_the_prompt_may_follow_an_option(model):
    assert main(["run", str(model), "--device", "cpu", "--max-tokens", "1", "the"]) == 0


def test_text_is_shown_in_whole_characters_and_each_token_is_decoded_a_few_times():
    vocabulary = {"\u2581a": 256} | {f"<0x{n:02X}>": n for n in range(256)}
    encoder = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    steps = decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)
    encoder.decoder, decoded, pieces = decoders.Sequence(list(steps)), [], []
    counting = SimpleNamespace(decode=lambda ids: decoded.extend(ids) or encoder.decode(ids))
    answer = Answer(SimpleNamespace(backend_tokenizer=counting), stops=[], show=pieces.append)
    for token in [0, 256, *"€".encode(), 256, 10, 0xFF, *[256] * 500, 0xE2]:
        answer.put(torch.tensor([token]))
    answer.end()
    assert pieces == ["a", "€", " a", "\n", "\ufffd a", *[" a"] * 499, "\ufffd"]
    assert len(decoded) < 2000


# ---- Conversations

TURNS = "{% for m in messages %}[{{ m.role[0] }}{{ m.content }}]{% endfor %}[a"
FORGETFUL = TURNS.replace("m.content", "m.content * (m.role != 'assistant')")


@pytest.fixture
def converse(monkeypatch, capsys):
    """Gives the exit status, the standard error, and for each turn its ids, the answer, and the tokens read."""

    def converse(path, lines, *options, is_terminal=False):
        turns, write = [], Writer.write

        def watched(writer, ids, most_tokens, answer):
            turns.append((ids, answer, write(writer, ids, most_tokens, answer)))
            return turns[-1][2]

        with monkeypatch.context() as patch:
            patch.setattr(Writer, "write", watched)
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines), "utf-8", newline="\n"))
            patch.setattr(sys.stdin, "isatty", lambda: is_terminal)
            status = main(["run", str(path), "--device", "cpu", "--max-tokens", "4", *options])
        return status, capsys.readouterr().err, turns

    return converse


def text_of(path, ids):
    return qgen.torch.load_tokenizer(path).decode(ids)


@pytest.mark.parametrize(
    ("template", "text", "reread"),
    [
        (TURNS, "[sS][uone][a!!!!][utwo][a", "!][utwo][a"),
        (FORGETFUL, "[sS][uone][a][utwo][a", "][utwo][a"),
        (None, "S\none!!!!\ntwo", "!\ntwo"),
    ],
    ids=["a template", "one that rewrites", "none"],
)
def test_a_turn_reads_only_what_is_new(template, text, reread, model, converse):
    path = with_logits(model, np.arange(300) == 3, {"tokenizer.chat_template": template})
    status, notes, (_, (ids, _, read)) = converse(path, b"\xef\xbb\xbfone\r\n \n\ntwo", "--system", "S")
    assert (status, text_of(path, ids), text_of(path, ids[-read:])) == (0, text, reread)
    assert ("no chat template" in notes) == (not template)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_writer_that_goes_back_in_its_cache_writes_as_a_new_one(family, build, device):
    """Mistral's window of 9 is shorter than the shared start. The second answer is stopped."""
    (packed, dense), text = build(family), padded(22)[0][0].tolist()
    tokenizer = SimpleNamespace(backend_tokenizer=SimpleNamespace(decode=lambda ids: "x" * len(ids)))
    for model in (dense, packed):
        writer, reads = Writer(model, remembers=True), []
        for turn, ids in enumerate([text[:16], text[:12] + text[17:], text[:12] + text[18:], text[:12], text[1:5]]):
            answer, expected = (Answer(tokenizer, [], show=len) for _ in range(2))
            answer.is_stopped = expected.is_stopped = turn == 1
            reads.append(writer.write(ids, 2, answer))
            Writer(model, remembers=False).write(ids, 2, expected)
            assert answer.ids == expected.ids
        assert reads == [16, 5, 4, 1, 4]


@pytest.mark.parametrize(("signals", "status"), [([SIGINT], 0), ([SIGINT, SIGINT], 130), ([SIGTERM], 130)])
def test_ctrl_c_stops_only_the_answer(signals, status, model, converse, monkeypatch):
    signal(SIGINT, default_int_handler)  # a shell's background job starts with it ignored
    path, waiting = with_logits(model, np.arange(300) == 3, {"tokenizer.chat_template": TURNS}), list(signals)

    def interrupt(text):
        while waiting:
            raise_signal(waiting.pop())

    monkeypatch.setattr("qgen.cli.run._print_text", interrupt)
    returned, notes, turns = converse(path, b"one\ntwo\n")
    assert returned == status
    if not status:
        assert "; stopped" in notes
        assert (text_of(path, turns[1][0]), turns[1][1].text) == ("[uone][a!][utwo][a", "!!!!")


def test_a_full_context_ends_a_pipe_and_leaves_a_terminal_its_conversation(model, converse):
    path = with_logits(model, np.arange(300) == 3, {"tokenizer.chat_template": TURNS})
    lines = b"one\n" + b"x" * 100 + b"\n\xff\n" + b"x" * 76 + b"\n"
    status, notes, turns = converse(path, lines)
    assert (status, len(turns)) == (1, 1)
    assert "qgen: the context is full: with this line the conversation has 118 tokens" in notes
    status, notes, turns = converse(path, lines, is_terminal=True)
    assert (status, [answer.text for _, answer, _ in turns]) == (0, ["!!!!", "!!"])
    assert "not UTF-8" in notes
    assert "tokens a second; the context is full" in notes
