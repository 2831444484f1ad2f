"""The changes that a checkpoint's configuration files declare to its `tokenizer.json`."""

import json
from dataclasses import dataclass, field
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers

from samebits.client_json import Json

_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# By transformers' `tokenizer_class`: the special tokens that the configuration may omit.
_DEFAULT_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
}
# By `model_type`: the class that overrides the declared one, and the class if none is declared.
_FORCED_CLASSES = {"mistral": "TokenizersBackend", "mixtral": "TokenizersBackend", "qwen2": "Qwen2Tokenizer"}
_DEFAULT_CLASSES = {
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
    "gpt2": "GPT2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
}

# The pre-tokenizer pattern of Mistral's Tekken vocabulary, which `fix_mistral_regex` selects.
_PREFIX, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_TEKKEN_PATTERN = (
    rf"{_PREFIX}{_UPPER}*{_LOWER}+|{_PREFIX}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class LegacyFiles:
    """The content of the files that apply only if `tokenizer_config.json` has no `added_tokens_decoder`."""

    special_tokens_map: Json = field(default_factory=dict)
    added_tokens: Json = field(default_factory=dict)


def configure_backend(
    backend: tokenizers.Tokenizer, config: Json, legacy_files: LegacyFiles, model_config: Json
) -> dict[str, str]:
    """Apply `tokenizer_config.json` to `backend` in place, and return the special tokens by name."""
    if config.get("fast_tokenizer_files"):
        raise ValueError("fast_tokenizer_files is not supported; save the tokenizer as tokenizer.json")
    if "added_tokens_decoder" in config:
        legacy_files = LegacyFiles()
    class_name = _resolve_class_name(config, model_config)
    if class_name == "LlamaTokenizer":
        _set_prepend_scheme(backend, config)
    elif class_name in ("GPT2Tokenizer", "Qwen2Tokenizer") and config.get("add_prefix_space") is not None:
        for step in _list_steps(backend.pre_tokenizer):
            if isinstance(step, pre_tokenizers.ByteLevel):
                step.add_prefix_space = config["add_prefix_space"]
    if config.get("fix_mistral_regex") and _has_old_tekken_pattern(backend, model_config):
        backend.pre_tokenizer[0] = pre_tokenizers.Split(tokenizers.Regex(_TEKKEN_PATTERN), "isolated")

    defaults = {
        name: content
        for name, content in _DEFAULT_TOKENS.get(class_name, {}).items()
        if backend.token_to_id(content) is not None
    }
    if backend.padding:
        defaults.setdefault("pad_token", backend.padding["pad_token"])
    named = _find_named_tokens(defaults | config, legacy_files.special_tokens_map)
    extra = _find_extra_tokens(config, legacy_files.special_tokens_map)
    _add_tokens(backend, config, legacy_files.added_tokens, named, extra)

    backend.encode_special_tokens = bool(config.get("split_special_tokens"))
    # These three are training options that a saved tokenizer retains.
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, tokenizers.models.BPE) and backend.model.dropout:
        backend.model.dropout = None
    return {name: token.content for name, token in named.items()}


def serialize_pipeline(backend: tokenizers.Tokenizer) -> Json:
    """Everything that `configure_backend` can change, in the format of `tokenizer.json`."""
    added_tokens = sorted(backend.get_added_tokens_decoder().items())
    return {
        "normalizer": serialize_steps(backend.normalizer),
        "pre_tokenizer": serialize_steps(backend.pre_tokenizer),
        "decoder": serialize_steps(backend.decoder),
        "added_tokens": [{"id": token_id} | _serialize_token(token) for token_id, token in added_tokens],
        "split_special_tokens": backend.encode_special_tokens,
    }


def serialize_steps(component: Any) -> list[Json]:
    """The steps of a normalizer, pre-tokenizer or decoder, which may be None or a sequence."""
    if component is None:
        return []
    state = json.loads(component.__getstate__())
    keys = state.keys() & {"normalizers", "pretokenizers", "decoders"}
    return list(state[keys.pop()]) if keys else [state]


def _list_steps(pre_tokenizer: Any) -> list[Any]:
    is_sequence = isinstance(pre_tokenizer, pre_tokenizers.Sequence)
    return list(pre_tokenizer) if is_sequence else [pre_tokenizer]


def _resolve_class_name(config: Json, model_config: Json) -> str:
    model_type = str(model_config.get("model_type"))
    declared = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    name = _FORCED_CLASSES.get(model_type) or declared or _DEFAULT_CLASSES.get(model_type, "")
    return str(name).removesuffix("Fast")


def _has_old_tekken_pattern(backend: tokenizers.Tokenizer, model_config: Json) -> bool:
    """Versions of transformers before 5 converted Tekken vocabularies with another pattern."""
    major_version = int(str(model_config.get("transformers_version") or 0).partition(".")[0])
    is_tekken = model_config.get("model_type") == "mistral" and backend.get_vocab_size() > 100_000
    return is_tekken and major_version < 5 and isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence)


def _set_prepend_scheme(backend: tokenizers.Tokenizer, config: Json) -> None:
    """`add_prefix_space` and `legacy` select the text segments that SentencePiece prefixes with a space."""
    steps = serialize_steps(backend.normalizer) + serialize_steps(backend.pre_tokenizer)
    if not any("▁" in (step.get("content"), step.get("replacement")) for step in steps):
        return
    current = "always" if any(step["type"] == "Prepend" for step in steps) else "never"
    current = next((step["prepend_scheme"] for step in steps if "prepend_scheme" in step), current)
    declared = {key: value for key, value in config.items() if value is not None}
    scheme = "always" if declared.get("legacy", current == "always") else "first"
    if not declared.get("add_prefix_space", current != "never"):
        scheme = "never"
    if scheme == current:
        return
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    decoder_steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(decoder_steps + [decoders.Strip(" ", 1)] * (scheme != "never"))


def _find_named_tokens(config: Json, special_tokens_map: Json) -> dict[str, AddedToken]:
    """`special_tokens_map.json` overrides only the standard names, which come first."""
    standard = {name: value for name, value in special_tokens_map.items() if name in _STANDARD_NAMES}
    values = {
        name: value
        for name, value in (dict.fromkeys(_STANDARD_NAMES) | special_tokens_map | config | standard).items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    for source in (config, special_tokens_map):
        if isinstance(extra := source.get("extra_special_tokens"), dict):
            values |= extra
    return {name: _parse_token(value, special=True) for name, value in values.items()}


def _find_extra_tokens(config: Json, special_tokens_map: Json) -> list[AddedToken]:
    """`additional_special_tokens` is the older name of the list `extra_special_tokens`."""

    def get_list(source: Json, key: str) -> list[Any]:
        return value if isinstance(value := source.get(key), list) else []

    values = get_list(config, "extra_special_tokens") or get_list(config, "additional_special_tokens")
    values = values + get_list(special_tokens_map, "extra_special_tokens")
    values = values or get_list(special_tokens_map, "additional_special_tokens")
    return [_parse_token(value, special=True) for value in values]


def _add_tokens(
    backend: tokenizers.Tokenizer,
    config: Json,
    legacy_ids: Json,
    named: dict[str, AddedToken],
    extra: list[AddedToken],
) -> None:
    """A new token gets the next free id, whichever id is declared, so the order is significant."""
    existing, special = backend.get_added_tokens_decoder(), [*named.values(), *extra]
    if "added_tokens_decoder" in config:
        declared = {int(key): _parse_token(value) for key, value in config["added_tokens_decoder"].items()}
    else:
        special_contents = {token.content for token in special}
        declared = {
            int(token_id): _parse_token(content, special=content in special_contents)
            for content, token_id in legacy_ids.items()
        } | backend.get_added_tokens_decoder()
    tokens = {token.content: token for _, token in sorted(declared.items())}
    for token in named.values():
        if token.content in tokens:
            tokens[token.content].special = True
    states = {token.content: _serialize_token(token) for token in existing.values()}
    for token in special:
        if token.content not in states:
            tokens.setdefault(token.content, token)
    changed = [token for content, token in tokens.items() if _serialize_token(token) != states.get(content)]
    if changed:
        backend.add_tokens(changed)


def _parse_token(value: str | Json, **overrides: bool) -> AddedToken:
    fields: Json = ({"content": value} if isinstance(value, str) else value) | overrides
    return AddedToken(fields["content"], **{flag: fields[flag] for flag in _TOKEN_FLAGS if flag in fields})


def _serialize_token(token: AddedToken) -> Json:
    return {name: getattr(token, name) for name in ("content", *_TOKEN_FLAGS)}
