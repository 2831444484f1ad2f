"""The fingerprint is pinned, ignores Python names, and changes with everything that can change a bit."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import samebits
from samebits import LLM
from samebits.backends.canonical_graph import serialize_graph
from samebits.backends.program import Activation, Value, Weight
from samebits.identity import Identity, digest_of
from samebits.models import record_program

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
CONFIGS = {
    "llama": SIZES,
    "gemma3_text": SIZES | {"sliding_window": 8},
    "qwen3_moe": SIZES | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16},
    "gpt2": {"vocab_size": 64, "n_embd": 32, "n_head": 2, "n_layer": 1},
}
SETTINGS = {"load_format": "dummy", "skip_tokenizer_init": True}

# These change only with the kernels' NUMERICS or with FINGERPRINT_FORMAT_VERSION.
PINNED_FINGERPRINT = "fp_a5bd5c3c0cb3be7b2e35b2a374234385"
PINNED_GRAPH_DIGESTS = {
    "llama": "f8a7bafedec4b3652d67c390ec6a524c",
    "gemma3_text": "0d91f76de23c536231032af0a9ccc06b",
    "qwen3_moe": "d0bdfd523c84b8b580f6e055252190f8",
    "gpt2": "9dd862aa37ebbbe351b1deb9b90749fb",
}


def build_ops(model_type):
    return record_program(CONFIGS[model_type] | {"model_type": model_type}).ops


@pytest.fixture
def model_directory(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"model_type": "llama"}))
    return tmp_path


def get_fingerprint(model, **settings):
    with LLM(model, **settings) as llm:
        return llm.fingerprint


def test_the_fingerprint_is_pinned(model_directory):
    assert get_fingerprint(model_directory, **SETTINGS) == PINNED_FINGERPRINT
    assert {name: digest_of(serialize_graph(build_ops(name))) for name in CONFIGS} == PINNED_GRAPH_DIGESTS


def test_renaming_classes_and_fields_keeps_the_fingerprint(model_directory):
    package = shutil.copytree(Path(samebits.__file__).parent, model_directory / "renamed" / "samebits")
    for path in package.rglob("*.py"):
        if "kernels" not in path.parts:  # Edited kernels would be compiled again.
            path.write_text(re.sub(r"\b(Gains|Projection|num_query)\b", r"\1_2", path.read_text()))
    script = f"""
import samebits.backends.program as program
from samebits import LLM
print(program.Gains_2.__name__, LLM({str(model_directory)!r}, **{SETTINGS}).fingerprint)
"""
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["Gains_2", PINNED_FINGERPRINT]


def generate_mutations(value):
    """Yield copies of an op, or of one of its fields, that differ from it in one leaf."""
    match value:
        case None | Value():  # Another family sets the field. Values follow from the weights and the order.
            return
        case bool():
            yield not value
        case Activation():
            yield from (other for other in Activation if other != value)
        case int() | float():
            yield value * 2 + 1
        case Weight():
            yield Weight("other", value.shape)
            yield Weight(value.name, (*value.shape, 1))
        case tuple():
            for index, item in enumerate(value):
                yield from (
                    (*value[:index], other, *value[index + 1 :]) for other in generate_mutations(item)
                )
        case _:
            for field in dataclasses.fields(value):
                for other in generate_mutations(getattr(value, field.name)):
                    yield dataclasses.replace(value, **{field.name: other})


@pytest.mark.parametrize("model_type", CONFIGS)
def test_every_field_of_every_op_enters_the_fingerprint(model_type):
    ops = build_ops(model_type)
    graphs = [ops, *map(list, generate_mutations(tuple(ops)))]
    assert len({digest_of(serialize_graph(graph)) for graph in graphs}) == len(graphs) > 40


def test_the_dataflow_enters_the_fingerprint():
    embedding, norm, qkv, *other_ops = build_ops("llama")
    skips_norm = [embedding, norm, dataclasses.replace(qkv, x=embedding.out), *other_ops]
    assert serialize_graph(skips_norm) != serialize_graph(build_ops("llama"))


def test_only_settings_that_can_change_a_bit_enter_the_fingerprint(model_directory):
    significant = [
        {"dtype": "float32"},
        {"quantization": "int8"},
        {"logprobs_mode": "processed"},
        {"kv_cache_config": {"max_attention_window": [8]}},
    ]
    fingerprints = {get_fingerprint(model_directory, **SETTINGS, **settings) for settings in significant}
    assert len(fingerprints - {PINNED_FINGERPRINT}) == len(significant)
    neutral = {"num_threads": 1, "max_num_tokens": 16, "speculative_config": None, "max_batch_size": 2}
    neutral |= {"kv_cache_config": {"tokens_per_block": 16, "enable_block_reuse": False}}
    assert get_fingerprint(model_directory, **SETTINGS, **neutral) == PINNED_FINGERPRINT


def test_key_order_and_absent_components_do_not_matter():
    expected = Identity({"dtype": "float32", "weights": {"a": "1", "b": "2"}}).fingerprint
    assert (
        Identity({"weights": {"b": "2", "a": "1"}, "dtype": "float32", "new": None}).fingerprint == expected
    )
    with pytest.raises(TypeError, match="Weight is not JSON serializable"):
        digest_of(Weight("a", (1,)))
