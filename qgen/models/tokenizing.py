"""A GGUF model's tokenizer: transformers builds it, and it is then brought in line with llama.cpp's."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import Keys, TokenType
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

from qgen.codegen.errors import Error
from qgen.models.configuration import architecture_of
from qgen.runtime.gguf_file import GgufFile, read_gguf
from qgen.runtime.gguf_writer import write_gguf

_ROLES = {
    "bos_token": Keys.Tokenizer.BOS_ID,
    "eos_token": Keys.Tokenizer.EOS_ID,
    "unk_token": Keys.Tokenizer.UNK_ID,
    "pad_token": Keys.Tokenizer.PAD_ID,
}
# For these pre-tokenizers llama.cpp starts a text with BOS by default, and takes a word that is one token as it is.
_LIKE_LLAMA_3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "midm-2.0", "tekken", "pixtral")


def load_tokenizer(path: str | os.PathLike[str]) -> Any:
    return build_tokenizer(read_gguf(path))


def build_tokenizer(file: GgufFile) -> Any:
    """transformers reads it from a copy of the metadata alone, since it would stumble over unknown types of tensor."""
    architecture_of(file)
    path, metadata = file.paths[0], file.metadata
    if not (tokens := metadata.get(Keys.Tokenizer.LIST)):
        raise Error(f"{path} holds no tokenizer")
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(Path(folder, "metadata.gguf"), file.encoded_metadata(), [], [], file.alignment)
        try:
            built = PreTrainedTokenizerFast.from_pretrained(folder, gguf_file="metadata.gguf")
        except (LookupError, ValueError) as error:
            raise Error(f"transformers cannot build the tokenizer of {path}: {error}") from None
    usually_bos = metadata[Keys.Tokenizer.MODEL] == "llama" or metadata.get(Keys.Tokenizer.PRE) in _LIKE_LLAMA_3
    return PreTrainedTokenizerFast(
        tokenizer_object=_corrected(built.backend_tokenizer, metadata),
        chat_template=built.chat_template,
        add_bos_token=metadata.get(Keys.Tokenizer.ADD_BOS, usually_bos),
        add_eos_token=metadata.get(Keys.Tokenizer.ADD_EOS, False),
        **{role: tokens[metadata[key]] for role, key in _ROLES.items() if key in metadata},
    )


def _corrected(built: Tokenizer, metadata: Mapping[str, Any]) -> Any:
    """transformers respells special tokens that are not ASCII, and then adds them again past the vocabulary's end."""
    tokens, kinds = metadata[Keys.Tokenizer.LIST], dict(enumerate(metadata.get(Keys.Tokenizer.TOKEN_TYPE, ())))
    kinds |= {metadata[key]: TokenType.CONTROL for key in _ROLES.values() if key in metadata}
    whole = {n: kind for n, kind in kinds.items() if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)}
    state = json.loads(built.to_str()) | {"added_tokens": [], "post_processor": None}
    if metadata[Keys.Tokenizer.MODEL] == "gpt2":
        state["model"]["vocab"] = {tokens[n] if n in whole else text: n for text, n in state["model"]["vocab"].items()}
        state["model"]["ignore_merges"] = metadata.get(Keys.Tokenizer.PRE) in _LIKE_LLAMA_3
    tokenizer = Tokenizer.from_str(json.dumps(state))
    tokenizer.add_tokens(
        [AddedToken(tokens[n], special=kind == TokenType.CONTROL, normalized=False) for n, kind in whole.items()]
    )
    return tokenizer
