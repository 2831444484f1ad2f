"""Tiny tokenizer directories, loaded as the engine loads them but without weights."""

import functools
import json
from types import SimpleNamespace

import tokenizers
from support import PROSE
from tokenizers import decoders, normalizers, pre_tokenizers

from samebits.config import Settings
from samebits.conversation import Conversation
from samebits.engine.model_text import load_text
from samebits.engine.prompts import encode
from samebits.models.files import ModelFiles

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]


def _train_bpe(pre_tokenizer, **options):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    backend.train_from_iterator([PROSE], tokenizers.trainers.BpeTrainer(show_progress=False, **options))
    return backend


@functools.cache
def _build_definition(style):
    if style == "byte_level":
        pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        options = {"initial_alphabet": pre_tokenizer.alphabet(), "special_tokens": SPECIAL_TOKENS}
        backend = _train_bpe(pre_tokenizer, vocab_size=400, **options)
        backend.decoder = decoders.ByteLevel()
        return backend.to_str()
    learned = json.loads(_train_bpe(pre_tokenizers.Metaspace(), vocab_size=200).to_str())["model"]
    pieces = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    merges, ids = list(map(tuple, learned["merges"])), {piece: id for id, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(SPECIAL_TOKENS)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    if style == "mistral":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        first = [normalizers.Prepend("▁")] * (style == "llama")
        backend.normalizer = normalizers.Sequence([*first, normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * (style != "gemma"))
    return backend.to_str()


def build_backend(style="byte_level"):
    """The other styles are SentencePiece, with the prefix space of `llama` (2), `mistral` or `gemma`."""
    return tokenizers.Tokenizer.from_str(_build_definition(style))


def write_files(directory, files, backend=None):
    """`files` maps relative paths to text or to JSON data."""
    for name, content in {"tokenizer.json": (backend or build_backend()).to_str(), **files}.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return directory


def load_model(directory, **settings):
    """The part of `ModelInfo` that prompts depend on."""
    tokenizer = load_text(Settings(model=str(directory), **settings), ModelFiles(str(directory)))
    return SimpleNamespace(tokenizer=tokenizer, need_tokenizer=lambda _: tokenizer, max_seq_len=8192)


def encode_chat(model, messages, **options):
    return encode(model, Conversation.parse({"messages": messages, **options}), None)
