"""Text to tokens, and tokens to bytes."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

import msgspec
import tokenizers

from samebits.client_json import Json
from samebits.errors import InvalidRequestError, StartupError
from samebits.text.chat_template import ChatTemplate
from samebits.text.control_tokens import ControlTokenSanitizer, remove_delimiters
from samebits.text.tokenizer_config import LegacyFiles, configure_backend, serialize_pipeline

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_UNSUPPORTED_ARGUMENTS = (
    "chat_template",
    "padding",
    "return_assistant_tokens_mask",
    "return_tensors",
    "tokenizer_kwargs",
    "truncation",
)
_PIECE_DECODERS = {"Replace", "Metaspace", "ByteFallback", "Fuse", "Strip"}


def _byte_level_alphabet() -> dict[str, int]:
    """Printable Latin-1 bytes stand for themselves; the rest take the letters from U+0100 on."""
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
    moved = {chr(256 + index): byte for index, byte in enumerate(hidden)}
    return {chr(byte): byte for byte in range(256) if byte not in hidden} | moved


_BYTE_OF = _byte_level_alphabet()


class Tokenizer:
    def __init__(
        self,
        definition: str,
        config: Json,
        legacy_files: LegacyFiles | None = None,
        model_config: Json | None = None,
    ) -> None:
        """From the text of `tokenizer.json`, and the content of `tokenizer_config.json` and `config.json`."""
        try:
            self._backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing narrower.
            raise StartupError(f"tokenizer.json is damaged: {error}") from None
        try:
            self.special_tokens = configure_backend(
                self._backend, config, legacy_files or LegacyFiles(), model_config or {}
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            file_names = "tokenizer_config.json, special_tokens_map.json or added_tokens.json"
            raise StartupError(f"cannot apply {file_names}: {type(error).__name__}: {error}") from None
        self.template: ChatTemplate | None = None
        self._added_tokens = self._backend.get_added_tokens_decoder()
        self.special_ids = {token.content: id for id, token in self._added_tokens.items() if token.special}
        pipeline = serialize_pipeline(self._backend)
        self._sanitizer = None
        if config.get("sanitize_control_tokens"):
            self._sanitizer = ControlTokenSanitizer(self._backend, config.get("chat_control_tokens"))
            pipeline["chat_control_tokens"] = config.get("chat_control_tokens")
        compact_definition = msgspec.json.format(definition.encode(), indent=-1)  # Without whitespace.
        serialized_pipeline = json.dumps(pipeline, sort_keys=True).encode()
        self.digest = hashlib.sha256(serialized_pipeline + compact_definition).hexdigest()

        decoders = pipeline["decoder"]
        kinds = {decoder["type"] for decoder in decoders}
        self._byte_level, self._byte_fallback = kinds == {"ByteLevel"}, "ByteFallback" in kinds
        if not self._byte_level and not (kinds and kinds <= _PIECE_DECODERS):
            raise StartupError(
                f"tokenizer.json: the decoder {sorted(kinds)} is neither byte-level nor SentencePiece"
            )
        self._adds_space = "Strip" in kinds or any(
            decoder.get("prepend_scheme", "never") != "never" for decoder in decoders
        )
        self.token_bytes = functools.cache(self._token_bytes)
        self.token_name = functools.cache(self._token_name)

    @property
    def eos_token_id(self) -> int | None:
        return self._backend.token_to_id(self.special_tokens.get("eos_token", ""))

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, this call releases the GIL and computes no offsets.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def need_template(self) -> ChatTemplate:
        if not self.template:
            raise InvalidRequestError(
                "messages: this model has no chat template; set chat_template", "messages"
            )
        return self.template

    def render_chat(
        self,
        messages: list[Json],
        add_generation_prompt: bool,
        variables: dict[str, Any],
        tools: list[Json] | None,
        continue_final_message: bool | str,
    ) -> str:
        """The text to pass to `encode_chat`. Control tokens in the inputs are escaped if so configured."""
        template = self.need_template()
        if self._sanitizer:
            literals = template.select_template(tools).literals
            messages, variables, tools = self._sanitizer.escape((messages, variables, tools), literals)
        return template.render(messages, add_generation_prompt, variables, tools, continue_final_message)

    def encode_chat(self, text: str, add_special_tokens: bool = False) -> tuple[list[int], str]:
        """The ids of the result of `render_chat`, and its text without escapes."""
        if not self._sanitizer:
            return self.encode(text, add_special_tokens), text
        if add_special_tokens:
            message = "add_special_tokens: must be false for a chat, since sanitize_control_tokens is set"
            raise InvalidRequestError(message, "add_special_tokens")
        encode_text = functools.partial(self.encode, add_special_tokens=False)
        return self._sanitizer.encode(text, encode_text), remove_delimiters(text)

    def apply_chat_template(
        self,
        conversation: list[Json],
        tools: list[Json] | None = None,
        documents: list[Json] | None = None,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool | str = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> str | list[int]:
        """For scripts that call transformers' method of this name. Other keywords go to the template."""
        for name in filter(variables.get, _UNSUPPORTED_ARGUMENTS):
            raise InvalidRequestError(f"{name}: not supported", name)
        if variables.get("sanitize_control_tokens") not in (None, self._sanitizer is not None):
            message = "sanitize_control_tokens: can be set only in tokenizer_config.json"
            raise InvalidRequestError(message, "sanitize_control_tokens")
        if not conversation or not all(isinstance(message, dict) for message in conversation):
            raise InvalidRequestError("conversation: must be a non-empty list of messages", "conversation")
        render = self.render_chat if tokenize else self.need_template().render
        variables["documents"] = documents
        text = render(conversation, add_generation_prompt, variables, tools, continue_final_message)
        return self.encode_chat(text)[0] if tokenize else text

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """As in transformers, SentencePiece's leading space stays if a special token precedes it."""
        skipped_ids = set(self.special_ids.values() if skip_special_tokens else ())
        data = b"".join(self.token_bytes(id) for id in token_ids if id not in skipped_ids)
        return (data.removeprefix(b" ") if self._adds_space else data).decode(errors="replace")

    def split(self, token_ids: Iterable[int]) -> list[bytes]:
        """Each token's part of a whole text, less the space that SentencePiece puts before one."""
        token_ids, special = list(token_ids), set(self.special_ids.values())
        parts = list(map(self.token_bytes, token_ids))
        first = next((index for index, id in enumerate(token_ids) if id not in special), None)
        if self._adds_space and first is not None:
            parts[first] = parts[first].removeprefix(b" ")
        return parts

    def _token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text. The ids that pad a model's vocabulary add nothing."""
        added = self._added_tokens.get(token_id)
        token: str = added.content if added else self._backend.id_to_token(token_id) or ""
        if self._byte_level:
            # An added token is literal text, unless the model's merges produce the same id.
            if added and (added.special or not self._is_model_token(token, token_id)):
                return token.encode()
            in_alphabet = all(letter in _BYTE_OF for letter in token)
            return bytes(_BYTE_OF[letter] for letter in token) if in_alphabet else token.encode()
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        return token.replace("▁", " ").encode()

    def _is_model_token(self, token: str, token_id: int) -> bool:
        model = self._backend.model
        return model.token_to_id(token) == token_id and [item.id for item in model.tokenize(token)] == [
            token_id
        ]

    def _token_name(self, token_id: int) -> str:
        """A token as logprobs show it. One that is not whole characters shows its bytes."""
        data = self.token_bytes(token_id)
        if not data:
            return f"token_id:{token_id}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
