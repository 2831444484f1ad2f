import pytest
import torch
from live_servers import serving
from model_files import copy_model, edit_json
from safetensors.torch import load_file, save_file
from support import MESSAGES, P5, ids, run

from samebits import LLM, StartupError

pytestmark = pytest.mark.usefixtures("single_threaded")

WEIGHTS = "model.safetensors"
NORM = "model.norm.weight"


def behaviour(folder, **settings):
    with LLM(folder, **settings) as llm:
        return llm.fingerprint, run(llm, ids(40), max_tokens=2, prompt_logprobs=1, logprobs=1, seed=0)


def rewrite(folder, change):
    tensors = load_file(folder / WEIGHTS)
    (folder / WEIGHTS).unlink()
    save_file(change(tensors), folder / WEIGHTS)


@pytest.mark.parametrize(
    ("stored", "dtype"), [("float16", "bfloat16"), ("float32", "bfloat16"), ("float16", "float32")]
)
def test_a_stored_type_loads_as_its_conversion_would(small_copy, stored, dtype):
    def cast(name, scale):
        return lambda tensors: {
            key: (value * scale).to(getattr(torch, name)) for key, value in tensors.items()
        }

    rewrite(small_copy, cast(stored, 1.003))
    before = behaviour(small_copy, dtype=dtype)
    rewrite(small_copy, cast(dtype, 1))
    assert behaviour(small_copy, dtype=dtype) == before


def test_both_forms_of_rope_theta_and_a_byte_order_mark(small_copy):
    config = small_copy / "config.json"
    edit_json(config, rope_theta=100_000, rope_parameters=None)
    expected = behaviour(small_copy)
    edit_json(config, rope_theta=None, rope_parameters={"rope_theta": 100_000, "rope_type": "default"})
    config.write_text(config.read_text(), "utf-8-sig")
    assert behaviour(small_copy) == expected


CHANGES = {
    "a weight": lambda folder: rewrite(folder, lambda tensors: tensors | {NORM: tensors[NORM] * 2}),
    "the configuration": lambda folder: edit_json(folder / "config.json", rms_norm_eps=1e-3),
    "an EOS id": lambda folder: edit_json(folder / "generation_config.json", eos_token_id=[2, 282]),
    "the template": lambda folder: (folder / "chat_template.jinja").write_text("{{ messages }}"),
    "the tokenizer": lambda folder: edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"}),
}


@pytest.fixture(scope="module")
def small_llm(small_model):
    with LLM(small_model) as llm:
        yield llm


@pytest.mark.parametrize("change", CHANGES)
def test_the_fingerprint_follows(small_llm, small_copy, change):
    CHANGES[change](small_copy)
    with LLM(small_copy) as llm:
        assert llm.fingerprint != small_llm.fingerprint


def cut_short(folder):
    data = (folder / WEIGHTS).read_bytes()
    (folder / WEIGHTS).unlink()
    (folder / WEIGHTS).write_bytes(data[:-10])


def configure(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


FAULTS = {
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    "has no tokenizer.json": lambda folder: (folder / "tokenizer.json").unlink(),
    "has no model.safetensors": lambda folder: (folder / WEIGHTS).unlink(),
    "config.json is not valid JSON": lambda folder: (folder / "config.json").write_text("{"),
    "tokenizer.json is damaged": lambda folder: (folder / "tokenizer.json").write_text("{}"),
    "template is invalid at line 1": lambda folder: (folder / "chat_template.jinja").write_text("{% if %}"),
    "model.safetensors is damaged": cut_short,
    "lacks the tensor model.layers.2": configure(num_hidden_layers=3),
    "config.json implies": configure(intermediate_size=64),
    "stored as I8": lambda folder: rewrite(folder, lambda tensors: tensors | {NORM: tensors[NORM].char()}),
    "mamba is not supported.*llama": configure(model_type="mamba"),
    "quantized": configure(quantization_config={"quant_method": "awq"}),
    "rope_type: must be .*'yarn', not 'longrope'": configure(rope_parameters={"rope_type": "longrope"}),
    "hidden_size": configure(hidden_size=None),
    "share KV heads": configure(num_key_value_heads=3),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_checkpoint_gives_one_line(small_copy, message):
    FAULTS[message](small_copy)
    with pytest.raises(StartupError, match=message) as caught:
        LLM(small_copy)
    assert "\n" not in str(caught.value)


def test_dummy_weights_need_only_the_configuration(small_copy):
    (small_copy / WEIGHTS).unlink()
    assert behaviour(small_copy, load_format="dummy") == behaviour(small_copy, load_format="dummy")


def test_the_checkpoints_sampling_defaults_apply_only_when_opted_in(small_llm, small_model, tmp_path):
    llm = small_llm  # A random model repeats no token unless the penalty is below 1.
    edit_json(copy_model(small_model, tmp_path) / "generation_config.json", repetition_penalty=0.1)
    request, texts = {"temperature": 0, "max_tokens": 32}, {}
    for source, penalty in (("trtllm", None), ("auto", 0.1)):
        with (
            LLM(tmp_path, generation_config=source) as copy,
            serving(tmp_path, generation_config=source) as server,
        ):
            result = copy.generate(P5, request)
            texts[source] = server.complete(prompt=P5, **request)["choices"][0]["text"]
            assert result.outputs[0].text == texts[source] == run(llm, P5, repetition_penalty=penalty).text
            assert result.sampling_params.repetition_penalty == penalty
            assert (
                server.http.get("/server_info").json()["sampling_defaults"].get("repetition_penalty")
                == penalty
            )
            assert (copy.fingerprint == llm.fingerprint) == (penalty is None)
    assert texts["auto"] != texts["trtllm"]


def test_every_file_that_names_an_eos_id_counts(small_copy):
    edit_json(small_copy / "config.json", eos_token_id=0)
    edit_json(small_copy / "generation_config.json", eos_token_id=[282])
    with LLM(small_copy) as llm:
        for token in (0, 2, 282):
            params = {"logit_bias": {token: 100}, "max_tokens": 9}
            assert llm.chat(MESSAGES, params).outputs[0].token_ids == [token]
            assert run(llm, P5, **params, ignore_eos=True).length == 9
