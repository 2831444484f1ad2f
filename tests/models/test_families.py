"""Each family against transformers, and against its own solo runs."""

import functools
import json
from dataclasses import replace

import families
import numpy as np
import pytest
import torch
from families import CASES, errors, load, tokens
from model_files import copy_model, edit_json, random_model, reference_logits
from safetensors.torch import load_file, save_file
from scipy.special import log_softmax
from support import PROSE, chosen, run
from transformers import AutoModelForCausalLM

from samebits import LLM, RequestError, StartupError
from samebits.backends import tensors
from samebits.backends.program import Activation, Attention, Embed, GatedLinear, Linear, Mixture, Norm
from samebits.core.geometry import NO_WINDOW
from samebits.models import FAMILIES, record_program
from samebits.models.pretrained import PretrainedModel

WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Gives the folder of a case, and its transformers model."""

    @functools.cache
    def build(case):
        folder = tmp_path_factory.mktemp(case)
        return folder, families.build(case, folder)

    return build


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def behaviour(folder):
    with load(folder) as llm:
        return llm.fingerprint, run(llm, tokens(40), max_tokens=2, prompt_logprobs=1, logprobs=1, seed=0)


def test_every_architecture_has_a_case():
    family_classes = dict(FAMILIES.values())
    assert {family_classes[architecture] for architecture, _ in CASES.values()} == set(
        family_classes.values()
    )


@pytest.mark.parametrize("case", CASES)
def test_logprobs_match_transformers(checkpoint, case):
    folder, oracle = checkpoint(case)
    with load(folder, dtype="float32") as wide, load(folder) as narrow:
        assert errors(wide, oracle, tokens(600)).max() < 1e-3
        assert errors(narrow, oracle, tokens(600)).mean() < 0.06


@pytest.mark.parametrize("case", CASES)
def test_the_bits_are_those_of_a_solo_run(checkpoint, case):
    families.check_equality(checkpoint(case)[0])


@pytest.mark.parametrize("case", ["mixtral", "qwen3-moe"])
def test_experts_give_the_same_bits_in_any_company(checkpoint, case):
    """From one row for an expert to several bands of them, on any number of threads."""
    outputs = []
    for num_threads, max_num_tokens in ((1, 1), (2, 13), (3, 1024)):
        with load(checkpoint(case)[0], num_threads=num_threads, max_num_tokens=max_num_tokens) as llm:
            outputs.append(run(llm, tokens(700), max_tokens=0, prompt_logprobs=1))
    assert outputs[0] == outputs[1] == outputs[2]


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("qwen3-moe", {"norm_topk_prob": True, "decoder_sparse_step": 3, "use_sliding_window": False}),
        ("mixtral", {"num_experts_per_tok": 3, "sliding_window": None}),
        ("qwen2", {"layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen2", {"use_sliding_window": False}),
        ("llama-yarn", {"rope_parameters": families.YARN | {"attention_factor": 1.5}}),
        ("gemma3", {"attention_bias": True, "tie_word_embeddings": False}),
        ("gpt2", {"scale_attn_weights": False, "n_inner": 51, "tie_word_embeddings": False}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_other_settings_match_transformers(tmp_path, case, changes):
    oracle = families.build(case, tmp_path, **changes)
    with load(tmp_path, dtype="float32") as llm:
        assert errors(llm, oracle, tokens(100)).max() < 1e-3


def test_tied_experts_go_to_the_lowest(checkpoint, tmp_path):
    def with_experts(name, change):
        folder = copy_model(checkpoint("mixtral")[0], tmp_path / name)
        stored = load_file(folder / WEIGHTS)
        (folder / WEIGHTS).unlink()
        silenced = ("gate.weight", f"{change}.w2.weight")
        save_file(
            {key: value * (not key.endswith(silenced)) for key, value in stored.items()}, folder / WEIGHTS
        )
        return behaviour(folder)[1]

    all_three = with_experts("all", "none")
    assert with_experts("no last", "experts.2") == all_three != with_experts("no second", "experts.1")


def test_a_token_whose_scores_for_experts_are_nan_fails_alone(checkpoint, tmp_path):
    stored = load_file(copy_model(checkpoint("qwen3-moe")[0], tmp_path) / WEIGHTS)
    stored["model.embed_tokens.weight"][7] = torch.nan
    (tmp_path / WEIGHTS).unlink()
    save_file(stored, tmp_path / WEIGHTS)
    params = {"max_tokens": 1, "logprobs": 1, "seed": 0}
    with load(tmp_path, kv_cache_config={"enable_block_reuse": False}) as llm:
        broken, sound = (llm.generate_async([token] * 200, params) for token in (7, 8))
        with pytest.raises(RequestError, match="NaN"):
            broken.result()
        assert sound.result().outputs[0] == run(llm, [8] * 200, **params)


def test_a_model_loads_only_if_its_steps_fit_the_queue(checkpoint, tmp_path):
    config = copy_model(checkpoint("mixtral")[0], tmp_path) / "config.json"
    edit_json(config, num_hidden_layers=600)
    with load(tmp_path, load_format="dummy", max_seq_len=64) as llm:
        assert run(llm, tokens(9), max_tokens=9).length == 9
    edit_json(config, num_hidden_layers=1400)
    with pytest.raises(StartupError, match="too many layers"):
        load(tmp_path, load_format="dummy", max_seq_len=64)


def without_biases(op):
    return replace(op, projections=tuple(replace(each, bias=None) for each in op.projections))


def plain_rotation(op):
    pairs = np.arange(len(op.frequencies))
    return replace(op, frequencies=tuple(op.frequencies[1] ** pairs))


def setting(**fields):
    return lambda op: replace(op, **fields)


def gains_with(**fields):
    return lambda op: replace(op, gains=replace(op.gains, **fields))


# For each odd feature: the cases that have it, the op that carries it, and that op without it.
FEATURES = {
    "window": ("mistral mixtral qwen2 qwen3-moe gemma3", Attention, setting(window=NO_WINDOW)),
    "window's edge": ("mistral qwen2 gemma3", Attention, lambda op: replace(op, window=op.window - 1)),
    "score scale": (
        "llama-yarn qwen3 gemma3 gpt2",
        Attention,
        lambda op: replace(op, scale=op.heads.size**-0.5),
    ),
    "stretched rotation": ("llama3 llama-yarn qwen3", Attention, plain_rotation),
    "head norms": ("qwen3 qwen3-moe gemma3", Attention, setting(norms=None)),
    "order of head norms": ("qwen3 gemma3", Attention, lambda op: replace(op, norms=op.norms[::-1])),
    "biases": ("qwen2 qwen3 gpt2", Linear, without_biases),
    "embedding scale": ("gemma3", Embed, setting(scale=1.0)),
    "positions": ("gpt2", Embed, setting(positions=None)),
    "centering": ("gpt2", Norm, setting(centered=False)),
    "norm bias": ("gpt2", Norm, gains_with(bias=None)),
    "gain offset": ("gemma3", Norm, gains_with(offset=0.0)),
    "gated GELU": ("gemma3", GatedLinear, setting(activation=Activation.SILU)),
    "GELU": ("gpt2", Linear, lambda op: replace(op, activation=min(op.activation, Activation.SILU))),
    "renormalizing": ("mixtral qwen3-moe", Mixture, lambda op: replace(op, renormalize=not op.renormalize)),
    "last expert": ("mixtral qwen3-moe", Mixture, lambda op: replace(op, num_active=op.num_active - 1)),
}


@pytest.mark.parametrize(
    ("feature", "case"), [(feature, case) for feature in FEATURES for case in FEATURES[feature][0].split()]
)
def test_the_comparison_notices_a_missing_feature(checkpoint, monkeypatch, feature, case):
    (folder, oracle), (_, kind, remove) = checkpoint(case), FEATURES[feature]
    program = record_program(config_of(folder))
    program.ops = [remove(op) if isinstance(op, kind) else op for op in program.ops]
    monkeypatch.setattr(PretrainedModel, "untie_distinct_head", lambda *_: program)
    with load(folder, dtype="float32") as llm:
        assert errors(llm, oracle, tokens(100)).max() > 0.02


@pytest.mark.parametrize("case", ["mixtral", "qwen3-moe", "gemma3-vision", "gpt2"])
def test_tensors_load_as_published_and_as_in_memory(checkpoint, tmp_path, monkeypatch, case):
    folder, oracle = checkpoint(case)
    in_memory = {
        name.removeprefix("transformer."): value.clone() for name, value in oracle.state_dict().items()
    }
    assert not load_file(folder / WEIGHTS).keys() <= in_memory.keys()
    (copy_model(folder, tmp_path) / WEIGHTS).unlink()
    save_file(in_memory, tmp_path / WEIGHTS)
    expected = behaviour(folder)
    monkeypatch.setattr(tensors, "SLAB_ROWS", 16)
    assert behaviour(tmp_path) == expected


OLDER_FORMS = {
    "llama3": {"rope_theta": 5e5, "rope_scaling": families.LLAMA3 | families.STRETCHED},
    "llama-yarn": {"rope_scaling": {"type": "yarn", **families.STRETCHED}, "max_position_embeddings": 128},
    "mixtral": {},
    "qwen2": {},
    "qwen3-moe": {"num_experts": 70},
    "gemma3": {"rope_scaling": families.GEMMA["rope_scaling"], "sliding_window_pattern": 2},
}


@pytest.mark.parametrize("case", OLDER_FORMS)
def test_the_older_form_of_a_configuration_gives_the_same_program(checkpoint, case):
    config = config_of(checkpoint(case)[0])
    newer = {"rope_parameters", "layer_types", *["num_local_experts"] * (case == "qwen3-moe")}
    older = {key: config[key] for key in config.keys() - newer} | OLDER_FORMS[case]
    assert record_program(older) == record_program(config)


def test_theta_counts_in_either_place(checkpoint):
    config = config_of(checkpoint("mistral")[0])
    inner = config | {"rope_parameters": {"rope_theta": 777}}
    outer = config | {"rope_parameters": None, "rope_theta": 777}
    assert record_program(inner) == record_program(outer) != record_program(config)


def test_mistral_follows_layer_types(checkpoint):
    config = config_of(checkpoint("mistral")[0]) | {"layer_types": ["full_attention", "sliding_attention"]}
    assert record_program(config).kv_groups().windows == (NO_WINDOW, families.WINDOW)


ORIGINAL_LIMIT = "original_max_position_embeddings"
REFUSALS = [
    ("mistral", {"rope_scaling": {"type": "longrope"}}, "'llama3' or 'yarn', not 'longrope'"),
    ("mistral", {"rope_parameters": {"rope_type": "yarn"}}, "yarn needs a factor"),
    ("mistral", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters"),
    ("mistral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ("mistral", {"hidden_act": "relu"}, "hidden_act.*not 'relu'"),
    ("mistral", {"quantization_config": {"quant_method": "gptq"}}, r"\(gptq\).*bf16, fp16, fp32"),
    ("mistral", {"model_type": "gemma2"}, "model_type gemma2 is not.*gemma3_text"),
    ("mistral", {"model_type": None, "architectures": ["Mamba"]}, "Mamba is not.*Gemma3ForCausalLM"),
    ("mistral", {"is_causal": False}, "is_causal.*not False"),
    ("gpt2", {"is_causal": None}, "is_causal.*not None"),
    ("gemma3-vision", {"text_config": {"is_causal": False}}, "text_config.is_causal"),
    ("mistral", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
    ("mistral", {"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
    ("mistral", {"rope_scaling": families.YARN | {"factor": None, ORIGINAL_LIMIT: 0}}, ORIGINAL_LIMIT),
    ("mixtral", {"num_experts_per_tok": 4}, "num_experts_per_tok exceeds the 3"),
    ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, "not 'linear_attention'"),
    ("qwen2", {"layer_types": ["full_attention"]}, "layer_types has no entry for layer 1"),
    ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
    ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
    ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation.*not 'gelu'"),
    ("gemma3", {"rope_parameters": {"rope_theta": 5}}, "rope_parameters.*sliding_attention"),
    ("gemma3-vision", {"text_config": 3}, "text_config"),
    ("gpt2", {"activation_function": "gelu"}, "activation_function.*not 'gelu'"),
    ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ("gpt2", {"n_head": 4}, "n_embd must divide"),
    ("gpt2", {"n_inner": 7}, r"c_fc.weight has the shape \(66, 264\), but config.json implies \(66, 7\)"),
]


@pytest.mark.parametrize(("case", "changes", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_what_is_not_supported_is_refused_by_name(checkpoint, tmp_path, case, changes, message):
    edit_json(copy_model(checkpoint(case)[0], tmp_path) / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


def test_an_id_that_only_pads_the_vocabulary_can_be_a_prompt(tmp_path):
    random_model(tmp_path, vocab_size=53_248)
    with LLM(tmp_path) as llm:
        params = {"temperature": 2, "n": 4, "max_tokens": 100, "seed": 0}
        outputs = [output.token_ids for output in llm.generate("Hello", params, use_tqdm=False).outputs]
        assert max(map(max, outputs)) >= len(llm.tokenizer.vocabulary())
        results = llm.generate(outputs, {"max_tokens": 1, "prompt_logprobs": 0}, use_tqdm=False)
        assert [result.outputs[0].length for result in results] == [1] * 4


def check_logprobs(oracle, prompt, output):
    sequence = prompt + output.token_ids
    logprobs = log_softmax(reference_logits(oracle, sequence), axis=1)
    expected = logprobs[np.arange(len(sequence) - 1), sequence[1:]]
    assert chosen(output.prompt_logprobs + output.logprobs) == pytest.approx(expected, abs=1e-3)


SCORED = {"max_tokens": 9, "prompt_logprobs": 0, "logprobs": 0, "seed": 0, "ignore_eos": True}


def test_gpt2_up_to_its_last_position(checkpoint):
    (directory, oracle), prompt = checkpoint("gpt2"), tokens(1020)
    with load(directory, dtype="float32") as llm:
        output = run(llm, prompt, **SCORED)
    assert len(prompt) + output.length == 1024
    check_logprobs(oracle, prompt, output)


def test_the_real_gpt2():
    name = "openai-community/gpt2"
    with LLM(name, dtype="float32") as llm:
        assert run(llm, "One, two, three, four,", temperature=0, max_tokens=3).text == " five, six"
        prompt = llm.tokenizer.encode(PROSE)[:64]
        output = run(llm, prompt, **SCORED)
    check_logprobs(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval(), prompt, output)
