from pathlib import Path

import pytest
from gguf import TokenType
from models import LETTERS, llama_cpp_source, write_model

import qgen
from qgen.torch import load_tokenizer

START, END, USER = (f"<\uff5c{name}\uff5c>" for name in ("begin\u2581text", "end\u2581text", "User"))


def tokenizer_for(path, pre, add_bos=None):
    def describe(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre)
        writer.add_token_list([START, END, USER, *LETTERS, "th"])
        writer.add_token_types([TokenType.CONTROL] * 2 + [TokenType.USER_DEFINED] + [TokenType.NORMAL] * 257)
        writer.add_token_merges(["t h"])
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(1)
        writer.add_chat_template("{{ bos_token }}" + USER + "{{ messages[0].content }}")
        if add_bos is not None:
            writer.add_add_bos_token(add_bos)

    return load_tokenizer(write_model(path / "m.gguf", {}, "llama", describe))


def test_special_tokens_that_are_not_ascii_keep_their_ids(tmp_path):
    tokenizer = tokenizer_for(tmp_path, "qwen2")
    assert (len(tokenizer), tokenizer.bos_token_id, tokenizer.eos_token_id) == (260, 0, 1)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "th"}], return_dict=False) == [0, 2, 259]
    assert tokenizer.decode([0, 2, 259, 1], skip_special_tokens=True) == USER + "th"


@pytest.mark.parametrize(
    ("pre", "add_bos", "ids"),
    [("llama-bpe", None, [0, 259]), ("llama-bpe", False, [259]), ("qwen2", None, [259]), ("qwen2", True, [0, 259])],
)
def test_a_text_starts_as_in_llama_cpp(pre, add_bos, ids, tmp_path):
    assert tokenizer_for(tmp_path, pre, add_bos)("th").input_ids == ids


def test_a_tokenizer_of_an_unknown_kind_is_refused(tmp_path):
    tokenizer_for(tmp_path, "qwen2")
    (tmp_path / "bad.gguf").write_bytes((tmp_path / "m.gguf").read_bytes().replace(b"gpt2", b"rwkv"))
    with pytest.raises(qgen.Error, match="cannot build the tokenizer"):
        load_tokenizer(tmp_path / "bad.gguf")


@pytest.mark.parametrize(("name", "start"), [("gpt-2", []), ("qwen2", []), ("llama-bpe", [128000]), ("llama-spm", [1])])
def test_llama_cpps_vectors(name, start):
    path = llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    tokenizer = load_tokenizer(path)
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        if name != "llama-spm" or not text.startswith(" "):  # transformers does not add a second leading space
            assert tokenizer(text).input_ids == [*start, *map(int, line.split())]
