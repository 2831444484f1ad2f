"""The models that are measured."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

from samebits.models import record_program
from samebits.models.files import ModelFiles

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
LLAMA_1B = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rope_theta": 5e5,
    "tie_word_embeddings": True,
}


def program_of(model):
    return record_program(ModelFiles(model).json("config.json"))


@contextmanager
def folder_with(config):
    """A model with no weights, for `load_format: dummy`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder


@contextmanager
def three_models(model):
    """Each with its settings. Four of the 1B shape's sixteen layers are enough to time it."""
    with folder_with(LLAMA_1B | {"num_hidden_layers": 4}) as folder:
        random_weights = {"load_format": "dummy", "tokenizer": model}
        yield {"135M": (model, {}), "360M": (LARGER, {}), "1B shape": (folder, random_weights)}
