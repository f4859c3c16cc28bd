"""llama.cpp's common tokenizers, assembled from the parts of the `tokenizers` library."""

from typing import Any

from gguf import Keys, TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from qgen.codegen.errors import Error
from qgen.models.vocabulary import BYTE_PAIRS, LETTER_PAIRS, SENTENCEPIECE, Vocabulary, table

_SPACE = "\u2581"  # how SentencePiece spells a space
_HIDDEN = (TokenType.CONTROL, TokenType.UNKNOWN)  # `skip_special_tokens` leaves these out of a decoded text


def encoder_for(vocabulary: Vocabulary) -> Any:
    """A `tokenizers.Tokenizer` that adds neither BOS nor EOS."""
    metadata = vocabulary.metadata
    if not vocabulary.tokens:
        raise Error(f"{metadata.path} holds no tokenizer")
    builders = {SENTENCEPIECE: _sentencepiece, BYTE_PAIRS: _byte_pairs, LETTER_PAIRS: _letter_pairs}
    if vocabulary.kind not in builders:
        known = ", ".join(map(repr, builders))
        raise metadata.refusal(Keys.Tokenizer.MODEL, f"qgen cannot build the tokenizer, since it knows only {known}")
    if len(vocabulary.ids) < len(vocabulary.tokens):
        twice = next(token for index, token in enumerate(vocabulary.tokens) if vocabulary.ids[token] != index)
        raise Error(f"{metadata.path} is damaged: its vocabulary has the token {twice!r:.60} twice")
    whole = _whole_tokens(vocabulary)
    encoder = builders[vocabulary.kind](vocabulary, [token.content for token in whole])
    encoder.add_tokens(whole)
    return encoder


def adds_bos(vocabulary: Vocabulary) -> bool:
    if vocabulary.kind == LETTER_PAIRS:  # as in llama.cpp, whatever the file says: Gemma 4's first files were wrong
        return True
    by_default: bool = vocabulary.kind == SENTENCEPIECE or _pretokenizer(vocabulary).get("adds_bos", False)
    return vocabulary.metadata.value(Keys.Tokenizer.ADD_BOS, by_default)


def _whole_tokens(vocabulary: Vocabulary) -> list[Any]:
    """The tokens that are cut out of a text first. Most of Phi-3's take the white space after them too."""
    name = vocabulary.metadata.value(Keys.General.NAME, "").lower()
    is_phi_3 = "phi-3" in name or "phi3" in name
    return [
        AddedToken(
            token,
            special=kind in _HIDDEN,
            normalized=False,
            rstrip=is_phi_3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
        if kind in _HIDDEN or kind == TokenType.USER_DEFINED
    ]


def _sentencepiece(vocabulary: Vocabulary, whole: list[str]) -> Any:
    has_prefix = vocabulary.metadata.value(Keys.Tokenizer.ADD_PREFIX, True)
    unknown = vocabulary.tokens[vocabulary.roles["unk"]]
    encoder = Tokenizer(models.BPE(vocabulary.ids, _merges_by_score(vocabulary), unk_token=unknown, byte_fallback=True))
    _spell_spaces(encoder, whole, has_prefix)
    return encoder


def _letter_pairs(vocabulary: Vocabulary, whole: list[str]) -> Any:
    """Gemma 4's vocabulary is spelt as SentencePiece's are, but lists its merges. They stop at the ends of lines."""
    encoder = Tokenizer(models.BPE(vocabulary.ids, _listed_merges(vocabulary), byte_fallback=True))
    encoder.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    _spell_spaces(encoder, whole, has_prefix=False)
    return encoder


def _spell_spaces(encoder: Any, whole: list[str], has_prefix: bool) -> None:
    """As SentencePiece does. With `has_prefix`, a text gets one before it."""
    prefix = [normalizers.Prepend(_SPACE)] if has_prefix else []
    encoder.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    restore = [_respell(token.replace(_SPACE, " "), token) for token in whole if _SPACE in token]
    strip = [decoders.Strip(" ", left=1)] if has_prefix else []
    encoder.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), *restore, decoders.ByteFallback(), decoders.Fuse(), *strip]
    )


def _merges_by_score(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Every pair of tokens that joins into a token, with the best score first.

    Of pairs that score the same, SentencePiece joins the leftmost. Its runs of spaces all score the same, and putting
    the longer left part first has that effect. Other ties mean that the scores were lost, and the ids give their order.
    """
    ids, scores = vocabulary.ids, vocabulary.for_each_token(Keys.Tokenizer.SCORES, float, 0.0)
    ranked = []
    for index, token in enumerate(vocabulary.tokens):
        place = index if token.strip(_SPACE) else len(ids)
        cuts = (cut for cut in range(1, len(token)) if token[:cut] in ids and token[cut:] in ids)
        ranked += [(-scores[index], place, -cut, token[:cut], token[cut:]) for cut in cuts]
    return [(left, right) for *_, left, right in sorted(ranked)]


def _byte_pairs(vocabulary: Vocabulary, whole: list[str]) -> Any:
    vocabulary.metadata.expect("tokenizer.ggml.metaspace.prepend_scheme", "never")
    rules, ids = _pretokenizer(vocabulary), vocabulary.ids
    encoder = Tokenizer(models.BPE(ids, _listed_merges(vocabulary), ignore_merges=rules.get("whole_words", False)))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules["patterns"]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    # A byte that has no token is dropped, but its neighbours must not merge across the gap.
    lacking = "|".join(map(_escaped, sorted(letter for letter in alphabet if letter not in ids)))
    gaps = [pre_tokenizers.Split(Regex(lacking), "removed")] if lacking else []
    encoder.pre_tokenizer = pre_tokenizers.Sequence([*cuts, as_bytes, *gaps])
    # Whole tokens are plain text. The decoder would mistake some of them, such as "é", for spelt bytes.
    mistaken = [token for token in whole if not token.isascii() and alphabet.issuperset(token)]
    respelt = [_respell(token, as_bytes.pre_tokenize_str(token)[0][0]) for token in mistaken]
    encoder.decoder = decoders.Sequence([*respelt, decoders.ByteLevel()])
    return encoder


def _listed_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """The file's merges, without repeats and without those that the vocabulary has no tokens for."""
    if Keys.Tokenizer.MERGES not in vocabulary.metadata:
        raise vocabulary.metadata.refusal(Keys.Tokenizer.MERGES, "this kind of vocabulary needs them")
    ids, merges = vocabulary.ids, []
    for merge in dict.fromkeys(vocabulary.metadata.items(Keys.Tokenizer.MERGES, str)):
        left, _, right = merge.partition(" ")
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    return merges


def _pretokenizer(vocabulary: Vocabulary) -> dict[str, Any]:
    name = vocabulary.metadata.get(Keys.Tokenizer.PRE, str) or "default"
    known: list[dict[str, Any]] = table("pretokenizers")["pretokenizer"]
    for rules in known:
        if name in rules["names"]:
            return rules
    raise vocabulary.metadata.refusal(Keys.Tokenizer.PRE, "qgen does not know this pre-tokenizer")


def _respell(token: str, spelling: str) -> Any:
    """A decoder that replaces one token, and leaves alone the longer ones that contain it."""
    return decoders.Replace(Regex(rf"\A{_escaped(token)}\z"), spelling)


def _escaped(text: str) -> str:
    return "".join(rf"\x{{{ord(letter):X}}}" for letter in text)
