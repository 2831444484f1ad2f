"""Directories as other programs leave them, loaded here and by `from_pretrained` of transformers."""

import copy
import functools
import json
import mmap
import re
import threading
import time

import families
import numpy as np
import pytest
import torch
import transformers
from families import errors, load, tokens
from model_files import edit_json
from safetensors.torch import load_file, save_file, save_model

from samebits import InvalidRequestError, StartupError
from samebits.models import FAMILIES, family_of
from samebits.models.checkpoint import Safetensors

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
TIED_CASE = "qwen2"
PROMPT = tokens(40)  # Longer than the sliding window.


@pytest.fixture(scope="module")
def create_model(tmp_path_factory):
    """Returns a new copy of the transformers model of a case."""
    build = functools.cache(lambda case: families.build(case, tmp_path_factory.mktemp(case)))
    return lambda case: copy.deepcopy(build(case))


def load_reference(directory):
    reference, report = transformers.AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"], "transformers initialized these randomly"
    reference.set_experts_implementation("eager")
    return reference.eval()


def check_against_transformers(directory):
    """At start-up, and after an update from other weights. Returns the fingerprint."""
    reference = load_reference(directory)
    with load(directory, dtype="float32") as llm:
        assert errors(llm, reference, PROMPT).max() < 1e-3
        fingerprint = llm.fingerprint
        llm.update_weights({name: tensor * 2 for name, tensor in reference.state_dict().items()})
        assert llm.fingerprint != fingerprint
        llm.update_weights(directory)
        assert llm.fingerprint == fingerprint
    return fingerprint


def clone_tensors(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def save_tensors(model, directory, tensors):
    model.config.save_pretrained(directory)
    save_file(tensors, directory / WEIGHTS)


def permute_weights(model):
    other = copy.deepcopy(model)
    for parameter in other.parameters():
        parameter.data = parameter.data.roll(1, 0)
    return other


def save_sharded(model, directory):
    model.save_pretrained(directory, max_shard_size="100KB")
    assert (directory / INDEX).exists()


def save_file_beside_old_shards(model, directory):
    save_sharded(permute_weights(model), directory)
    save_file(clone_tensors(model), directory / WEIGHTS)


def save_over_old_shards(model, directory):
    save_sharded(permute_weights(model), directory)
    stale_index = (directory / INDEX).read_text()
    model.save_pretrained(directory)
    (directory / INDEX).write_text(stale_index)


def save_shards_beside_old_file(model, directory):
    save_sharded(model, directory)
    save_file(clone_tensors(permute_weights(model)), directory / WEIGHTS)


def save_shards_that_contradict_the_index(model, directory):
    """The index lists one tensor for each shard. The later shard also overrides the norm."""
    model.config.save_pretrained(directory)
    tensors = clone_tensors(model)
    (directory / "shards").mkdir()
    save_file({NORM: tensors[NORM] * 0, HEAD: tensors.pop(HEAD)}, directory / "shards/a.safetensors")
    save_file(tensors, directory / "shards/b.safetensors")
    weight_map = {EMBEDDING: "shards/b.safetensors", NORM: "shards/a.safetensors"}
    (directory / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def save_explicit_file(model, directory):
    permute_weights(model).save_pretrained(directory)
    save_file(clone_tensors(model), directory / "best.safetensors")
    edit_json(directory / "config.json", transformers_weights="best.safetensors")


def save_explicit_index(model, directory):
    save_shards_beside_old_file(model, directory)
    edit_json(directory / "config.json", transformers_weights=INDEX)


def save_with_save_model(model, directory):
    model.config.save_pretrained(directory)
    save_model(model, directory / WEIGHTS)
    assert EMBEDDING not in load_file(directory / WEIGHTS)


def save_state_dict(model, directory):
    save_tensors(model, directory, clone_tensors(model))


def save_base_model(model, directory):
    model.base_model.save_pretrained(directory)


def save_with_extra_prefix(model, directory):
    tensors = clone_tensors(model)
    save_tensors(model, directory, {f"{model.base_model_prefix}.{name}": tensors[name] for name in tensors})


def save_without_prefix(model, directory):
    tensors, prefix = clone_tensors(model), f"{model.base_model_prefix}."
    save_tensors(model, directory, {name.removeprefix(prefix): tensors[name] for name in tensors})


def save_with_unexpected_tensors(model, directory):
    names = ("v_head.summary.weight", "model.layers.9.mlp.up_proj.weight", "model.rotary_emb.inv_freq")
    save_tensors(model, directory, clone_tensors(model) | {name: torch.ones(3) for name in names})


def save_with_equal_duplicate(model, directory):
    tensors = clone_tensors(model)
    save_tensors(model, directory, tensors | {"norm.weight": tensors[NORM].clone()})


def save_mixed_dtypes(model, directory):
    tensors = {name: tensor.double() for name, tensor in clone_tensors(model).items()}
    save_tensors(model, directory, tensors | {HEAD: tensors[HEAD].bfloat16()})


def save_renamed(old, new):
    def save_with_other_names(model, directory):
        model.save_pretrained(directory)
        tensors = {name: tensor.clone() for name, tensor in load_file(directory / WEIGHTS).items()}
        renamed = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
        assert renamed.keys() != tensors.keys()
        save_file(renamed, directory / WEIGHTS)

    return save_with_other_names


def save_with_fsdp(model, directory):
    """As a trainer does: it gathers the state dict, and saves through the class that FSDP has made."""
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)  # No sockets.
    try:
        fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        tensors = {name: tensor.to_local().clone() for name, tensor in model.state_dict().items()}
        model.save_pretrained(directory, state_dict=tensors)
    finally:
        torch.distributed.destroy_process_group()
    # transformers 5.27 removes the prefix from this name, and earlier versions save it.
    edit_json(directory / "config.json", architectures=[type(model).__name__])
    assert type(model).__name__.startswith("FSDP")


LAYOUTS = [
    *(
        (TIED_CASE, save)
        for save in (
            save_sharded,
            save_file_beside_old_shards,
            save_over_old_shards,
            save_shards_that_contradict_the_index,
            save_explicit_file,
            save_explicit_index,
            save_with_save_model,
            save_state_dict,
            save_base_model,
            save_with_extra_prefix,
            save_with_unexpected_tensors,
            save_with_equal_duplicate,
            save_mixed_dtypes,
            save_with_fsdp,
        )
    ),
    *((case, save_without_prefix) for case in ("mixtral", "qwen3-moe", "gpt2", "gemma3-vision")),
    *((case, save_with_extra_prefix) for case in ("mixtral", "gpt2")),
    *((case, save_with_save_model) for case in ("gpt2", "gemma3-vision")),
    ("gemma3-vision", save_base_model),
    ("gemma3-vision", save_renamed(r"^language_model\.model\.", "model.language_model.model.")),
    ("gemma3-vision", save_renamed(r"^language_model\.model\.", "language_model.model.model.")),
    ("mixtral", save_renamed("block_sparse_moe", "mlp")),
    ("mixtral", save_renamed(r"^model\.", "")),
]


@pytest.mark.parametrize(("case", "save"), LAYOUTS)
def test_a_layout_loads_to_the_saved_model(create_model, tmp_path, case, save):
    model = create_model(case)
    expected = clone_tensors(model)
    save(model, tmp_path)
    with load(tmp_path, dtype="float32", load_format="dummy") as llm:
        llm.update_weights(expected)
        assert check_against_transformers(tmp_path) == llm.fingerprint


def test_a_single_file_takes_precedence_over_newer_shards(create_model, tmp_path, caplog):
    save_shards_beside_old_file(create_model(TIED_CASE), tmp_path)
    check_against_transformers(tmp_path)
    assert "ignoring the index" in caplog.text


def add_adapter(model, **options):
    import peft

    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "down_proj"]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_peft_merge_loads(create_model, tmp_path, options):
    adapted = add_adapter(create_model(TIED_CASE), **options)
    for parameter in adapted.parameters():
        parameter.data += 0.01 * parameter.requires_grad * torch.randn_like(parameter)
    adapted.merge_and_unload().save_pretrained(tmp_path)
    check_against_transformers(tmp_path)


@pytest.mark.parametrize("case", [TIED_CASE, "gpt2", "gemma3-vision"])
def test_a_stored_head_that_differs_in_its_last_row_overrides_the_tie(
    create_model, tmp_path, monkeypatch, case
):
    monkeypatch.setattr("samebits.backends.tensors.SLAB_ROWS", 64)
    model = create_model(case)
    tensors = clone_tensors(model)
    tensors[HEAD][-1] *= -1
    save_tensors(model, tmp_path, tensors)
    assert model.config.tie_word_embeddings
    check_against_transformers(tmp_path)


ORIGINAL_LIMIT = "original_max_position_embeddings"
SHORT_YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL_LIMIT: 64}
LAYER_TYPES = ["full_attention", "sliding_attention"]
CONFIG_CHANGES = [
    ("llama3", {"architectures": None}),
    ("llama3", {"architectures": ["MistralForCausalLM"], "sliding_window": 8}),
    ("llama3", {"is_causal": True, "per_layer_config": {}, "pretraining_tp": 2}),
    ("llama3", {"rope_parameters": SHORT_YARN | {"factor": None}}),
    ("llama3", {"rope_parameters": SHORT_YARN | {"factor": None}, ORIGINAL_LIMIT: 32}),
    ("llama3", {"rope_scaling": {"type": "dynamic", "factor": 4.0}, "max_position_embeddings": 64}),
    ("llama3", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    ("llama3", {"rope_theta": 100.0}),
    ("mistral", {"attention_bias": True, "mlp_bias": True}),
    ("mistral", {"layer_types": LAYER_TYPES, "head_dim": 18}),
    ("mistral", {"model_type": "ministral", "layer_types": LAYER_TYPES[::-1], "head_dim": 18}),
    ("mixtral", {"layer_types": LAYER_TYPES, "attention_bias": True}),
    ("mixtral", {"num_experts": 3, "num_local_experts": 5}),
    ("qwen2", {"layer_types": ["sliding_attention", "attention"], "attention_bias": False}),
    ("qwen3-moe", {"num_experts": 9, "num_local_experts": 70, "layer_types": ["full_attention"] * 3}),
    ("gemma3", {"mlp_bias": True, "hidden_act": "relu", "hidden_activation": "gelu_accurate"}),
    ("gemma3", {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 8.0}}),
    ("gemma3", {"rope_scaling": SHORT_YARN | {"truncate": False}, ORIGINAL_LIMIT: 512}),
    ("gemma3-vision", {"architectures": ["Gemma3ForCausalLM"]}),
    ("gpt2", {"num_attention_heads": 1, "num_hidden_layers": 1, "activation_function": "gelu_python_tanh"}),
]


@pytest.mark.parametrize(("case", "changes"), CONFIG_CHANGES, ids=str)
def test_a_configuration_means_what_it_does_in_transformers(create_model, tmp_path, case, changes):
    create_model(case).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with load(tmp_path, dtype="float32") as llm:
        assert errors(llm, load_reference(tmp_path), PROMPT).max() < 1e-3


def test_qwen3_moe_without_experts_is_dense(tmp_path):
    families.build("qwen3-moe", tmp_path, num_experts=0)
    check_against_transformers(tmp_path)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_defaults_are_those_of_transformers(model_type):
    explicit = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string(use_diff=False))
    assert family_of({"model_type": model_type}).record() == family_of(explicit).record()


def save_adapter(model, directory):
    add_adapter(model, target_modules=["q_proj"]).save_pretrained(directory)


def save_adapter_beside_model(model, directory):
    model.save_pretrained(directory)
    save_adapter(model, directory)


def save_unmerged(model, directory):
    save_state_dict(add_adapter(model, target_modules=["q_proj"]).get_base_model(), directory)


def save_pickle(model, directory):
    model.config.save_pretrained(directory)
    torch.save(model.state_dict(), directory / "pytorch_model.bin")


def save_without_a_shard(model, directory):
    save_sharded(model, directory)
    next(directory.glob("model-00002-*")).unlink()


def save_with_unequal_duplicate(model, directory):
    tensors = clone_tensors(model)
    save_tensors(model, directory, tensors | {"norm.weight": tensors[NORM] * 2})


def save_flattened(model, directory):
    save_tensors(model, directory, {name: tensor.flatten() for name, tensor in clone_tensors(model).items()})


def save_configured(**changes):
    def save_with_changes(model, directory):
        model.save_pretrained(directory)
        edit_json(directory / "config.json", **changes)

    return save_with_changes


def save_index(weight_map):
    def save_with_index(model, directory):
        model.config.save_pretrained(directory)
        (directory / INDEX).write_text(json.dumps({"weight_map": weight_map}))

    return save_with_index


REFUSALS = [
    (save_adapter, "holds a PEFT adapter.*merge_and_unload"),
    (save_adapter_beside_model, r"holds a PEFT adapter \(adapter_config.json\)"),
    (save_unmerged, r"lacks the tensor .*q_proj\.weight and 3 more.*q_proj\.base_layer\.weight"),
    (save_renamed("^", "_orig_mod."), f"lacks the tensor {EMBEDDING}.*_orig_mod.{EMBEDDING}"),
    (save_renamed("^", "module."), f"lacks the tensor {EMBEDDING}.*module.{EMBEDDING}"),
    (
        save_renamed(r"\.mlp", "._checkpoint_wrapped_module.mlp"),
        "lacks the tensor.*_checkpoint_wrapped_module",
    ),
    (save_pickle, "pytorch_model.bin is not loaded"),
    (save_without_a_shard, "has no model-00002-of"),
    (save_with_unequal_duplicate, f"{NORM} and norm.weight name one weight, and differ"),
    (save_flattened, f"{EMBEDDING} has the shape"),
    (save_configured(tie_word_embeddings=False), HEAD),
    (save_configured(is_causal=False), "is_causal"),
    (save_configured(transformers_weights="absent.safetensors"), "has no absent.safetensors"),
    (save_configured(transformers_weights="adapter_model.bin"), "transformers_weights: adapter_model.bin"),
    (
        save_configured(transformers_weights="a/../../b.safetensors"),
        "transformers_weights.*not a file inside",
    ),
    (save_index({NORM: "../model.safetensors"}), "not a file inside"),
    (save_index([WEIGHTS]), "weight_map must map"),
]


@pytest.fixture(scope="module")
def tied_llm(tmp_path_factory):
    """For updates that must change nothing."""
    directory = tmp_path_factory.mktemp("tied")
    families.build(TIED_CASE, directory)
    with load(directory, load_format="dummy") as llm:
        yield llm


def check_update_is_refused(llm, update, message, **options):
    before = llm.fingerprint, llm.weight_version
    with pytest.raises(InvalidRequestError, match=message):
        llm.update_weights(update, **options)
    assert (llm.fingerprint, llm.weight_version) == before


@pytest.mark.parametrize(("save", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_start_up_and_updates_refuse_alike(create_model, tied_llm, tmp_path, save, message):
    save(create_model(TIED_CASE), tmp_path)
    with pytest.raises(StartupError, match=message):
        load(tmp_path)
    check_update_is_refused(tied_llm, tmp_path, message)


def test_unexpected_tensors_are_logged_and_fail_only_a_partial_update(
    create_model, tied_llm, tmp_path, caplog
):
    save_with_unexpected_tensors(create_model(TIED_CASE), tmp_path)
    load(tmp_path).shutdown()
    assert re.search(r"Ignoring 2 tensors .* model\.layers\.9", caplog.text)
    check_update_is_refused(tied_llm, tmp_path, r"no tensor model\.layers\.9", partial=True)


# `tie_word_embeddings`, the stored tensors, and whether the loaded model is tied.
TIE_STATES = {
    "embedding only": (True, lambda table: {EMBEDDING: table}, True),
    "head only": (True, lambda table: {HEAD: table}, True),
    "equal": (True, lambda table: {HEAD: table.clone(), EMBEDDING: table}, True),
    "equal in bfloat16": (True, lambda table: {EMBEDDING: table, HEAD: table * 1.0001}, True),
    "distinct": (True, lambda table: {HEAD: -table, EMBEDDING: table}, False),
    "untied and equal": (False, lambda table: {EMBEDDING: table, HEAD: table.clone()}, False),
    "untied and distinct": (False, lambda table: {EMBEDDING: table, HEAD: -table}, False),
}


@pytest.fixture(scope="module")
def tie_checkpoints(create_model, tmp_path_factory):
    """For each state: the directory, its tensors, and the fingerprint of a fresh engine."""
    model, checkpoints = create_model(TIED_CASE), {}
    body = {name: tensor for name, tensor in clone_tensors(model).items() if name not in (HEAD, EMBEDDING)}
    for index, (state, (is_configured_tied, create_tables, _)) in enumerate(TIE_STATES.items()):
        directory = tmp_path_factory.mktemp("tie")
        tensors = body | create_tables(model.state_dict()[EMBEDDING].roll(index, 0))
        save_tensors(model, directory, tensors)
        edit_json(directory / "config.json", tie_word_embeddings=is_configured_tied)
        with load(directory) as llm:
            checkpoints[state] = directory, tensors, llm.fingerprint
    return checkpoints


@pytest.mark.parametrize("initial_state", ["head only", "distinct", "untied and equal"])
def test_an_update_gives_a_fresh_engines_tie_or_is_refused(tie_checkpoints, initial_state):
    was_configured_tied, _, was_tied = TIE_STATES[initial_state]
    initial_directory = tie_checkpoints[initial_state][0]
    with load(initial_directory) as llm:
        for state, (is_configured_tied, _, is_tied) in TIE_STATES.items():
            directory, tensors, expected_fingerprint = tie_checkpoints[state]
            updates = [(directory, False)]
            if is_configured_tied == was_configured_tied:  # Tensors are read with the running configuration.
                updates += [(tensors, False)]
            if HEAD in tensors and EMBEDDING in tensors:
                updates += [(directory, True)]
            for update, is_partial in updates:
                if is_tied == was_tied:
                    llm.update_weights(update, partial=is_partial)
                    assert llm.fingerprint == expected_fingerprint, state
                    llm.update_weights(initial_directory)
                else:
                    check_update_is_refused(
                        llm, update, "only a restart|lacks the tensor", partial=is_partial
                    )


def test_a_partial_update_of_a_tied_head_alone_is_refused(create_model, tied_llm):
    tensors = clone_tensors(create_model(TIED_CASE))
    check_update_is_refused(tied_llm, {HEAD: tensors[HEAD]}, f"tied to {EMBEDDING}", partial=True)
    check_update_is_refused(tied_llm, {key: tensors[key] for key in (HEAD, NORM)}, "differs", partial=True)


@pytest.fixture
def mapped_weights(create_model, tmp_path):
    """The float32 values of a checkpoint in `tmp_path`, mapped. Its pages are dirty, so mtime is final."""
    create_model(TIED_CASE).save_pretrained(tmp_path)
    with (tmp_path / WEIGHTS).open("r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    values = np.frombuffer(mapping, np.float32, offset=8 + int.from_bytes(mapping[:8], "little"))
    values *= 1
    return values


@pytest.mark.parametrize("is_partial", [False, True])
def test_a_file_rewritten_through_mmap_during_the_read_is_refused(
    tied_llm, mapped_weights, tmp_path, monkeypatch, is_partial
):
    monkeypatch.setattr("samebits.models.checkpoint.WRITER_WAIT_SECONDS", 0)
    read, first_call = Safetensors.read, threading.Lock()

    def read_then_rewrite(*arguments):
        rows = read(*arguments)
        if first_call.acquire(blocking=False):
            mapped_weights[:] *= 2
        return rows

    monkeypatch.setattr(Safetensors, "read", read_then_rewrite)
    check_update_is_refused(tied_llm, tmp_path, "changed while it was being read", partial=is_partial)


def test_a_writer_that_is_idle_during_the_read_is_detected(tied_llm, mapped_weights, tmp_path, monkeypatch):
    """The file is half rewritten, and the writer continues only when the reader waits for it."""
    middle, sleep, reader = len(mapped_weights) // 2, time.sleep, threading.current_thread()
    mapped_weights[:middle] *= 2

    def finish_writing(seconds):
        if threading.current_thread() is reader:
            mapped_weights[middle:] *= 2
        else:
            sleep(seconds)

    monkeypatch.setattr(time, "sleep", finish_writing)
    check_update_is_refused(tied_llm, tmp_path, "changed while it was being read")


def test_an_update_waits_only_if_the_file_is_open_for_writing(create_model, tmp_path, monkeypatch):
    create_model(TIED_CASE).save_pretrained(tmp_path)
    with load(tmp_path) as llm:
        for mode, wait_seconds in (("rb", 30), ("r+b", 0.1)):
            monkeypatch.setattr("samebits.models.checkpoint.WRITER_WAIT_SECONDS", wait_seconds)
            with (tmp_path / WEIGHTS).open(mode):
                start = time.monotonic()
                llm.update_weights(tmp_path)
                assert (time.monotonic() - start >= wait_seconds) == (mode == "r+b")
