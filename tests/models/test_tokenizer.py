import ast
import pickle
import random
import re
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
import transformers
from gguf import TokenType
from models import LETTERS, english, llama_cpp, llama_cpp_source, write_keys
from transformers.convert_slow_tokenizer import bytes_to_unicode

import qgen
from qgen.models.vocabulary import Vocabulary, table
from qgen.torch import load_tokenizer

START, END, USER = (f"<\uff5c{name}\uff5c>" for name in ("begin\u2581text", "end\u2581text", "User"))
CHAT = [{"role": "user", "content": "th"}]
TEMPLATE = USER + "{{ messages[0].content }}"
TH = 259

# No tilde and no combining accent is among these: some builds of llama.cpp cut them otherwise than its newer source.
PIECES = [
    *("the", "Hello", "camelCase", "HTTPServer", "I'm", "don'T", "'ll", "WE'RE", "x", "_", "snake_case", "Steps:"),
    *("1", "12", "345", "6789", "1234567", "3.14", "1,000", "\xbd", "\xb2", "\u0663\u0664", "\uff11"),
    *(" ", " ", " ", "  ", "    ", " " * 19, "\t", "\n", "\n\n", "\r\n", " \n", "\xa0", "\u3000", "\u2009", "\x0b"),
    *(".", "!?", "...", "-----", "(", ")", "/", "$", "+=", "`", "|", '"', "\\", "\x04", "\u2026", "\u3002", "\u2019"),
    *("\xe9t\xe9", "\xc9COLE", "\u041c\u0438\u0440", "\u4f60\u597d", "\u3072\u30ab", "\ud55c\uae00", "\u0633\u0644"),
    *("\U0001f600", "\U0001f468\u200d\U0001f469", "\u20ac", "\u2581", "<s>", "</s>", "<|endoftext|>", "<|user|>"),
]


def mixed_text(seed, pieces=1500):
    return "".join(random.Random(seed).choices(PIECES, k=pieces))


def small_vocabulary(folder, extra=(), template=None, **changes):
    """A file with three whole tokens, the bytes, "th" and `extra`. `changes` are keys in `tokenizer.ggml`."""
    types = [TokenType.CONTROL] * 2 + [TokenType.USER_DEFINED] + [TokenType.NORMAL] * (257 + len(extra))
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": [START, END, USER, *LETTERS, "th", *extra], "merges": ["t h"]}
    keys |= {"token_type": [*map(int, types)], "bos_token_id": 0, "eos_token_id": 1} | changes
    templates = template if isinstance(template, dict) else {"": template}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    keys |= {f"tokenizer.chat_template{suffix}": text for suffix, text in templates.items()}
    return write_keys(folder / "m.gguf", keys)


def small_tokenizer(folder, *arguments, **changes):
    return load_tokenizer(small_vocabulary(folder, *arguments, **changes))


def upstream(name):
    return llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf"


def llama_cpp_ids(path, text, folder):
    (folder / "text.txt").write_bytes(text.encode())
    printed = llama_cpp(
        "llama-tokenize", "-m", path, "-f", folder / "text.txt", "--ids", "--no-escape", "--log-disable"
    )
    return ast.literal_eval(printed.splitlines()[0])


def test_special_tokens_that_are_not_ascii_keep_their_ids(tmp_path):
    tokenizer = small_tokenizer(tmp_path, template="{{ bos_token }}" + TEMPLATE)
    assert (len(tokenizer), tokenizer.bos_token_id, tokenizer.eos_token_id) == (260, 0, 1)
    assert tokenizer.apply_chat_template(CHAT, return_dict=False) == [0, 2, TH]
    assert tokenizer.decode([0, 2, TH, 1], skip_special_tokens=True) == USER + "th"


def test_a_whole_token_is_decoded_as_the_text_that_it_is(tmp_path):
    types = [TokenType.NORMAL] * 260 + [TokenType.USER_DEFINED]
    tokenizer = small_tokenizer(tmp_path, ["<\xfcber>"], token_type=[*map(int, types)])
    assert tokenizer("th<\xfcber>").input_ids == [TH, 260]
    assert tokenizer.decode([TH, 260]) == "th<\xfcber>"


@pytest.mark.parametrize(
    ("pre", "add_bos", "ids"),
    [("llama-bpe", None, [0, TH]), ("llama-bpe", False, [TH]), ("qwen2", None, [TH]), ("qwen2", True, [0, TH])],
)
def test_a_text_starts_as_in_llama_cpp(pre, add_bos, ids, tmp_path):
    assert small_tokenizer(tmp_path, pre=pre, add_bos_token=add_bos)("th").input_ids == ids


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}", START, "  {% if true %}{% endif %}\n"])
@pytest.mark.parametrize("types", [{}, {"token_type": [1, 1, 4] + [1] * 257}], ids=["typed", "ordinary BOS"])
def test_a_chat_starts_with_one_bos(opening, types, tmp_path):
    tokenizer = small_tokenizer(tmp_path, template=opening + TEMPLATE, add_bos_token=True, **types)
    assert tokenizer.apply_chat_template(CHAT, return_dict=False) == [0, 2, TH]
    assert tokenizer.apply_chat_template([CHAT, CHAT], return_tensors="pt").input_ids.tolist() == [[0, 2, TH]] * 2


def test_the_added_bos_keeps_the_assistants_mask_and_stays_out_of_the_text(tmp_path):
    template = USER + "{% generation %}{{ messages[0].content }}{% endgeneration %}"
    tokenizer = small_tokenizer(tmp_path, template=template, add_bos_token=True)
    assert tokenizer.apply_chat_template(CHAT, return_assistant_tokens_mask=True).assistant_masks == [0, 0, 1]
    assert tokenizer.apply_chat_template(CHAT, tokenize=False) == USER + "th"


def test_special_ids_that_are_missing_or_too_large_fall_back(tmp_path):
    tokenizer = small_tokenizer(tmp_path, pre="llama-bpe", bos_token_id=None, eos_token_id=260, padding_token_id=999)
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id) == (11, 11, None)
    assert tokenizer.decode(tokenizer("th").input_ids, skip_special_tokens=True) == ")th"  # 11 stays an ordinary token


def test_chat_templates_are_chosen_by_name(tmp_path):
    def text(tokenizer, **options):
        return tokenizer.apply_chat_template(CHAT, tokenize=False, **options)

    named = {".tool_use": "{{ 'tools' }}", ".rag": "{{ 'documents' }}"}
    tokenizer = small_tokenizer(tmp_path, template={"": "{{ 'plain' }}"} | named)
    assert [text(tokenizer, chat_template=name) for name in (None, "default", "rag")] == ["plain", "plain", "documents"]
    assert text(tokenizer, tools=[{"name": "f"}]) == "tools"
    with pytest.raises(qgen.Error, match=r"'ragg' .* named default, rag, tool_use"):
        text(tokenizer, chat_template="ragg")
    assert text(small_tokenizer(tmp_path, template=named)) == "tools"
    with pytest.raises(qgen.Error, match="'rag'"):
        text(small_tokenizer(tmp_path, template=TEMPLATE), chat_template="rag")
    chatml = text(small_tokenizer(tmp_path, template="chatml"), add_generation_prompt=True)
    assert chatml == "<|im_start|>user\nth<|im_end|>\n<|im_start|>assistant\n"
    with pytest.raises(qgen.Error, match="'mistral-v7'"):
        text(small_tokenizer(tmp_path, template="mistral-v7"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": "rwkv"}, "model = 'rwkv'; qgen cannot build the tokenizer"),
        ({"pre": "kimi-k2"}, "pre = 'kimi-k2'; qgen does not know"),
        ({"metaspace.prepend_scheme": "first"}, "prepend_scheme = 'first'"),
        ({"merges": None}, "no tokenizer.ggml.merges"),
        ({"tokens": None}, "holds no tokenizer"),
        ({"tokens": ["a", "b", "a"]}, "the token 'a' twice"),
        ({"tokens": [1, 2]}, "tokens = .* each item text"),
        ({"token_type": [1]}, "token_type = .* each of the 260 tokens"),
        ({"add_bos_token": "yes"}, "add_bos_token = 'yes'; it must be true or false"),
    ],
)
def test_what_cannot_be_built_is_refused_by_its_key(changes, cause, tmp_path):
    with pytest.raises(qgen.Error, match=cause):
        small_tokenizer(tmp_path, **changes)


def test_a_tokenizer_can_be_saved_and_pickled(tmp_path):
    tokenizer = small_tokenizer(tmp_path, add_bos_token=True)
    tokenizer.save_pretrained(tmp_path / "saved")
    for copy in (transformers.AutoTokenizer.from_pretrained(tmp_path / "saved"), pickle.loads(pickle.dumps(tokenizer))):
        assert copy(USER + "th").input_ids == [0, 2, TH]


def test_digits_are_cut_off_before_white_space_is_grouped(tmp_path):
    """SmolLM2 writes numbered lists so. The merges are those of a double space and a blank line."""
    tokenizer = small_tokenizer(tmp_path, ["\u0120" * 2, "\u010a" * 2], pre="smollm", merges=["Ġ Ġ", "Ċ Ċ"])
    assert tokenizer.tokenize("a  1:\n\n2") == ["a", "ĠĠ", "1", ":", "ĊĊ", "2"]


@pytest.mark.parametrize(
    ("extra", "changes", "stops"),
    [
        (["<|endoftext|>", "<|im_end|>", "<|im_start|>"], {"eos_token_id": 261}, {260, 261}),
        (["<|fim_pad|>", "<|fim_prefix|>", "<|file_sep|>"], {}, {1, 260, 262}),
        (["<PAD>"], {"fim_pad_token_id": 5, "eot_token_id": 6, "eom_token_id": 7}, {1, 5, 6, 7}),
        (["<|end|>", "<|return|>"], {}, {1, 260, 261}),
        (["<|end|>", "<|return|>", "<|call|>"], {}, {1, 261, 262}),
        (["</s>", "<|tool_response>"], {}, {1, 261}),
    ],
)
def test_stop_tokens(extra, changes, stops, tmp_path):
    assert Vocabulary(qgen.read_gguf(small_vocabulary(tmp_path, extra, **changes))).stops == stops


def test_the_stop_tokens_are_those_in_llama_cpps_source():
    source = (llama_cpp_source() / "src" / "llama-vocab.cpp").read_text(encoding="utf-8")
    listing = source.partition("special_eog_ids.clear();")[2].partition("special_eog_ids.insert(t.second)")[0]
    listed = re.findall(r'^ *\|\| t\.first == "(.*?)"', listing, re.MULTILINE)
    assert listed and set(listed) <= set(table("special_tokens")["stops"])


@pytest.mark.parametrize(
    "name",
    [
        *("gpt-2", "qwen2", "qwen35", "llama-bpe", "llama-spm", "phi-3", "deepseek-coder", "deepseek-llm"),
        *("falcon", "mpt", "refact", "starcoder", "command-r", "gemma-4"),
    ],
)
def test_llama_cpps_vectors(name):
    path, separator = upstream(name), "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    tokenizer = load_tokenizer(path)
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        assert tokenizer(text, add_special_tokens=False).input_ids == (ids := [*map(int, line.split())])
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize(
    ("changes", "text", "ids"),
    [
        ({}, "<s>[INST]", [1, 1, 518, 25580, 29962]),
        ({"add_space_prefix": False}, "Hello", [1, 10994]),
        (dict.fromkeys(["bos_token_id", "eos_token_id", "unknown_token_id", "add_bos_token"]), "Hello", [1, 15043]),
    ],
)
def test_sentencepiece_spaces_and_defaults(changes, text, ids, tmp_path):
    keys = qgen.read_gguf(upstream("llama-spm")).metadata | {f"tokenizer.ggml.{k}": v for k, v in changes.items()}
    assert load_tokenizer(write_keys(tmp_path / "m.gguf", keys))(text).input_ids == ids


def test_a_vocabulary_whose_scores_were_lost_keeps_the_original_models_ids(tmp_path):
    """llama.cpp's converter writes one score for all tokens if the model comes without its SentencePiece file."""
    keys = qgen.read_gguf(upstream("llama-spm")).metadata | {"tokenizer.ggml.scores": [-1000.0] * 32000}
    lost, text = load_tokenizer(write_keys(tmp_path / "m.gguf", keys)), english(2000)
    assert lost(text).input_ids == llama_cpp_ids(upstream("llama-spm"), text, tmp_path)


@pytest.mark.parametrize("name", ["llama-spm", "mpt"])
def test_a_mixed_text_gets_llama_cpps_ids(name, tmp_path):
    text = mixed_text(name)
    assert load_tokenizer(upstream(name))(text).input_ids == llama_cpp_ids(upstream(name), text, tmp_path)


def test_a_vocabulary_in_the_manner_of_gemma_2_and_3(tmp_path):
    """Its runs of spaces and of line breaks are whole tokens, and a text gets no space before it."""
    keys = dict(qgen.read_gguf(upstream("llama-spm")).metadata) | {"tokenizer.ggml.add_space_prefix": False}
    tokens, types = (list(keys[f"tokenizer.ggml.{key}"]) for key in ("tokens", "token_type"))
    tokens[-3:] = "\n", "\n\n", "<end_of_turn>"
    for index, token in enumerate(tokens):
        if (len(token) > 1 and not token.strip("\u2581")) or index >= len(tokens) - 3:
            tokens[index], types[index] = token.replace("\u2581", " "), int(TokenType.USER_DEFINED)
    path = write_keys(tmp_path / "m.gguf", keys | {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types})
    text, tokenizer = mixed_text("gemma") + "<end_of_turn>\n\n\n a", load_tokenizer(path)
    assert tokenizer(text).input_ids == llama_cpp_ids(path, text, tmp_path)
    assert tokenizer.decode(tokenizer(" a   b\n\n c", add_special_tokens=False).input_ids) == " a   b\n\n c"


def test_phi_3s_special_tokens_take_the_white_space_after_them(tmp_path):
    path, text = upstream("phi-3"), "<|user|>\n Hello<|end|>\t<s> a</s> b<|endoftext|> c"
    assert load_tokenizer(path)(text).input_ids == llama_cpp_ids(path, text, tmp_path)


@pytest.mark.parametrize("name", [rules["names"][0] for rules in table("pretokenizers")["pretokenizer"]])
def test_each_pretokenizer_cuts_where_llama_cpp_does(name, tmp_path):
    """All neighbouring bytes can merge here, so a cut in another place shows. One byte has no token."""
    text, spelling = mixed_text(name), bytes_to_unicode()
    spelt = [spelling[byte] for byte in text.encode()]
    pairs = sorted({pair for pair in pairwise(spelt) if spelling[4] not in pair})
    random.Random(0).shuffle(pairs)
    tokens = [START, END, *(letter for letter in LETTERS if letter != spelling[4]), *map("".join, pairs), "the"]
    path = small_vocabulary(tmp_path, pre=name, tokens=tokens, token_type=None, merges=[*map(" ".join, pairs)])
    try:
        expected = llama_cpp_ids(path, text, tmp_path)
    except AssertionError:
        complaint = subprocess.run(["llama-tokenize", "-m", path, "-p", "a"], capture_output=True).stderr
        assert b"unknown pre-tokenizer type" in complaint
        pytest.skip(f"this llama.cpp is older than the pre-tokenizer {name}")
    assert load_tokenizer(path)(text).input_ids == expected
