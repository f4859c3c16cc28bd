"""A GGUF model's tokenizer as a transformers one, with its special tokens and chat templates."""

import os
from pathlib import Path
from typing import Any

from gguf import Keys, TokenType
from transformers import PreTrainedTokenizerFast

from qgen.codegen.errors import Error
from qgen.gguf.file import GgufFile
from qgen.models.encoders import adds_bos, encoder_for
from qgen.models.hub import open_model
from qgen.models.metadata import Metadata
from qgen.models.vocabulary import Vocabulary

_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The comment swallows the line break. So the template still starts on a line of its own, where Jinja trims it alike.
_WRITE_BOS = "{{ bos_token }}{# #}\n"
_AFTER_BOS = "{% set chat %}\nTEMPLATE{% endset %}{{ '' if chat.startswith(bos_token) else bos_token }}{{ chat }}"


def load_tokenizer(path: str | os.PathLike[str]) -> Any:
    """A transformers tokenizer that gives the ids that llama.cpp gives."""
    return build_tokenizer(open_model(path))


def build_tokenizer(file: GgufFile) -> Any:
    vocabulary, templates = Vocabulary(file), _chat_templates(file)
    if templates and Keys.Tokenizer.BOS_ID in file.metadata and "bos" in vocabulary.roles and adds_bos(vocabulary):
        vocabulary.types[vocabulary.roles["bos"]] = TokenType.CONTROL  # a chat's BOS is written as text
    tokenizer = GgufTokenizer(
        tokenizer_object=_Uncopied(encoder_for(vocabulary)),
        chat_template=templates if len(templates) > 1 else templates.get("default"),
        clean_up_tokenization_spaces=False,
    )
    # Given to the constructor, these would be cut out of every text, even where they are ordinary tokens.
    for role in vocabulary.roles.keys() & {"bos", "eos", "unk", "pad"}:
        setattr(tokenizer, f"{role}_token", vocabulary.tokens[vocabulary.roles[role]])
    tokenizer.add_bos_token = adds_bos(vocabulary)
    tokenizer.add_eos_token = vocabulary.metadata.value(Keys.Tokenizer.ADD_EOS, False)
    return tokenizer


def save_tokenizer(file: GgufFile, folder: Path) -> None:
    """For programs that load it with transformers alone, so its chat templates do what `GgufTokenizer` would.

    On loading, a token with a role would be cut out of every text. So an ordinary one has its role only in templates.
    """
    tokenizer, variables = build_tokenizer(file), ""
    tokenizer.__class__ = PreTrainedTokenizerFast
    wrapper = _AFTER_BOS if tokenizer.add_bos_token else "TEMPLATE"
    for role, token in tokenizer.special_tokens_map.items():
        if token not in tokenizer.get_added_vocab():
            variables += f"{{% set {role} = {token!a} %}}\n"
            setattr(tokenizer, role, None)
    templates = {
        name: variables + wrapper.replace("TEMPLATE", text.removesuffix("\n")) + "\n"  # Jinja drops one at the end
        for name, text in _chat_templates(file).items()
    }
    tokenizer.chat_template = templates if len(templates) > 1 else templates.get("default")
    tokenizer.save_pretrained(folder, save_jinja_files=False)  # those would take their names from the file


class _Uncopied:
    """Hands an encoder over to transformers, whose deep copy of it would take as long as building it did."""

    def __init__(self, encoder: Any) -> None:
        self._encoder = encoder

    def __deepcopy__(self, memo: object) -> Any:
        return self._encoder


def _chat_templates(file: GgufFile) -> dict[str, str]:
    """The file's templates by name. If there are any, one is called "default", and it is chosen as llama.cpp does."""
    metadata, prefix = Metadata(file), f"{Keys.Tokenizer.CHAT_TEMPLATE}."
    templates = {key.removeprefix(prefix): metadata.value(key, "") for key in file.metadata if key.startswith(prefix)}
    default = metadata.value(Keys.Tokenizer.CHAT_TEMPLATE, "")
    if default == "chatml" or (templates and not default):
        default = templates.get("tool_use") or _CHATML
    return templates | {"default": default} if default else {}


class GgufTokenizer(PreTrainedTokenizerFast):  # type: ignore[misc]
    """Differs from its base only in chats: their ids start with BOS if a text's do, and a name is never a template."""

    def get_chat_template(self, chat_template: str | None = None, tools: Any = None) -> str:
        if chat_template == "default":
            chat_template = tools = None
        template: str = super().get_chat_template(chat_template, tools)
        if "{" not in template:
            names = sorted(self.chat_template) if isinstance(self.chat_template, dict) else ["default"]
            others = f"; the model's are named {', '.join(names)}" if chat_template and self.chat_template else ""
            raise Error(f"the chat template {template!r:.60} is neither Jinja text nor a name that qgen knows{others}")
        return template

    def apply_chat_template(
        self,
        conversation: Any,
        tools: Any = None,
        documents: Any = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: Any = False,
        tokenize: bool = True,
        *more: Any,
        **options: Any,
    ) -> Any:
        apply, ending = super().apply_chat_template, (add_generation_prompt, continue_final_message)
        if tokenize and self.add_bos_token:
            for_ids = ("return_assistant_tokens_mask", "sanitize_control_tokens")
            for_text = {name: value for name, value in options.items() if name not in for_ids}
            text = apply(conversation, tools, documents, chat_template, *ending, False, **for_text)
            if not (text if isinstance(text, str) else text[0]).startswith(self.bos_token):
                chat_template = _WRITE_BOS + self.get_chat_template(chat_template, tools)
        return apply(conversation, tools, documents, chat_template, *ending, tokenize, *more, **options)
