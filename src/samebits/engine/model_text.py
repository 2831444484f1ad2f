"""What a checkpoint says about text: its tokenizer, template, end-of-sequence ids and sampling defaults."""

from pathlib import Path
from typing import Any

from samebits.config import Settings
from samebits.errors import InvalidRequestError, StartupError
from samebits.models.files import ModelFiles, read_text
from samebits.sampling_params import SamplingParams
from samebits.text.chat_template import ChatTemplate
from samebits.text.tokenizer import Tokenizer
from samebits.text.tokenizer_config import LegacyFiles

_CHECKPOINT_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def _tokenizer_files(settings: Settings, files: ModelFiles) -> ModelFiles:
    if not (settings.tokenizer or settings.tokenizer_revision):
        return files
    return ModelFiles(settings.tokenizer or settings.model, settings.tokenizer_revision)


def check_same_tokens(settings: Settings, files: ModelFiles, draft_files: ModelFiles) -> None:
    sources = (_tokenizer_files(settings, files), draft_files)
    if not settings.skip_tokenizer_init:
        ours, theirs = (
            Tokenizer(read_text(*source.require("tokenizer.json")), {}).vocabulary() for source in sources
        )
        if ours != theirs:
            raise StartupError(f"the draft model {draft_files.name} has another tokenizer than {files.name}")


def load_text(settings: Settings, files: ModelFiles) -> Tokenizer | None:
    if settings.skip_tokenizer_init:
        return None
    files = _tokenizer_files(settings, files)
    config = files.json("tokenizer_config.json")
    legacy_files = LegacyFiles(files.json("special_tokens_map.json"), files.json("added_tokens.json"))
    definition = read_text(*files.require("tokenizer.json"))
    tokenizer = Tokenizer(definition, config, legacy_files, files.json("config.json"))
    if settings.chat_template:
        sources = {"default": read_text(Path(settings.chat_template))}
    else:
        sources = _read_template_files(files) or _parse_templates(config, "tokenizer_config.json")
        # Only transformers' processors read this file, so the tokenizer's own templates take precedence.
        sources = sources or _parse_templates(files.json("chat_template.json"), "chat_template.json")
    if any(sources.values()):
        parsers = (settings.tool_parser, settings.reasoning_parser)
        tokenizer.template = ChatTemplate(sources, tokenizer.special_tokens, *parsers)
    return tokenizer


def _read_template_files(files: ModelFiles) -> dict[str, str]:
    default = files.text("chat_template.jinja")
    paths = files.folder.glob("additional_chat_templates/*.jinja")
    return ({} if default is None else {"default": default}) | {path.stem: read_text(path) for path in paths}


def _parse_templates(config: dict[str, Any], file_name: str) -> dict[str, str]:
    """The key `chat_template` holds one template, a list of named ones, or an object by name."""
    value = config.get("chat_template") or {}
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        value = {str(entry.get("name")): entry.get("template") for entry in value}
    sources = value if isinstance(value, dict) else {"default": value}
    if not all(isinstance(source, str) for source in sources.values()):
        raise StartupError(f"{file_name}: chat_template must be a string or a list of {{name, template}}")
    return sources


def find_eos_ids(files: ModelFiles, tokenizer: Tokenizer | None, vocab_size: int) -> frozenset[int]:
    """The three places that name one often disagree, and a token that any of them names ends a text."""
    ids = [tokenizer and tokenizer.eos_token_id]
    for name in ("config.json", "generation_config.json"):
        found = files.json(name).get("eos_token_id")
        ids += found if isinstance(found, list) else [found]
    return frozenset(token for token in ids if isinstance(token, int) and 0 <= token < vocab_size)


def sampling_defaults(settings: Settings, files: ModelFiles) -> dict[str, Any]:
    config = files.json("generation_config.json") if settings.generation_config == "auto" else {}
    defaults = {name: config[name] for name in _CHECKPOINT_DEFAULTS if config.get(name) is not None}
    try:
        checked = SamplingParams(**defaults)
    except InvalidRequestError as error:
        raise StartupError(f"generation_config.json: {error}") from None
    return {name: getattr(checked, name) for name in defaults} | {
        "logprobs_mode": settings.logprobs_mode.value
    }
