import json
import os
import socket
import subprocess
import sys

import pytest
from live_servers import serving
from support import one_line, samebits

from samebits import StartupError
from samebits.backends.device import ALONE
from samebits.cli.settings import read_settings
from samebits.schema import suggest
from samebits.server.protocol import ChatRequest
from samebits.transfer.cluster_key import ClusterKey


def failure(*arguments):
    return one_line(samebits("serve", *arguments), 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max_num_tokens", "many"], "max_num_tokens: must be a valid integer"),
        (["--kv-cache-tokens-per-block", "24"], "tokens_per_block: must be a power of two"),
        (["--kv_cache_max_tokens", str(10**15)], "GiB"),
        (["--max_seq_len", "9000"], "limit is 8192"),
        (["--config", "absent.yaml"], "absent.yaml"),
        (["--config", ""], "--config is empty"),
    ],
)
def test_a_wrong_setting_gives_one_line(small_model, flags, message):
    assert message in failure(small_model, "--port", "0", *flags)


def test_a_missing_or_damaged_checkpoint_gives_one_line(small_copy):
    assert "no folder" in failure(small_copy / "absent", "--port", "0")
    (small_copy / "model.safetensors").unlink()
    (small_copy / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert "model.safetensors is damaged" in failure(small_copy, "--port", "0")


def test_a_busy_port_gives_one_line(small_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in failure(small_model, "--port", str(taken.getsockname()[1]))


def test_flags_beat_the_file_in_either_spelling(small_model):
    flags = ["--max-num-tokens", "33", "--kv_cache_max_tokens", "640", "--no-kv-cache-enable-block-reuse"]
    file = {
        "max_num_tokens": 7,
        "max_batch_size": 9,
        "kv_cache_config": {"max_tokens": 64, "tokens_per_block": 16},
    }
    with serving(small_model, *flags, **file, enable_chunked_prefill=True, cuda_graph_config={}) as server:
        settings = server.http.get("/server_info").json()["settings"]
        assert "no effect in samebits: cuda_graph_config, enable_chunked_prefill" in server.log
    assert (settings["max_num_tokens"], settings["max_batch_size"], settings["max_seq_len"]) == (33, 9, 640)
    pool = settings["kv_cache_config"]
    assert (pool["max_tokens"], pool["tokens_per_block"], pool["enable_block_reuse"]) == (640, 16, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    (tmp_path / "c.yaml").write_text("# é\r\nmax_batch_size: 3\r\n", encoding)
    assert read_settings("m", str(tmp_path / "c.yaml")).max_batch_size == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_bach_size: 3", "max_bach_size: unknown name; did you mean max_batch_size"),
        (
            "kv_cache_config:\n  max_token: 3",
            "c.yaml, line 2: setting kv_cache_config.max_token: .*did you mean max_tokens",
        ),
        ("tensor_parallel_size: 2", "tensor_parallel_size: not supported"),
        ("kv_cache_config: {dtype: fp8}", "kv_cache_config.dtype: not supported"),
        ("dtype: float16", "'bfloat16' or 'float32', not 'float16'"),
        ("a: 1\nb 2\nc: 3", "line 2: .*name: value"),
        ("a: 1\n  b: 2", "line 2: .*indented"),
        ("a:\n    b: 1\n  c: 2", "line 3: .*indented"),
        ('a: "b\nc: 1\n', "line 1: a quote"),
        ("a: [1, 2\nb: 1", "line 1: a bracket"),
        ("speculative_config: off", "null turns it off"),
        ("a: 1\n---\nb: 1", "line 2: .*second document"),
        ("a: 1\nb: \x01", "line 2: .*UTF-8"),
        pytest.param("[" * 3000, "too deep", id="deep"),
        ("\nrevision: 1.10", "line 2: setting revision: .*quotes"),
        ("max_batch_size: 1:30", "line 1: .*valid integer"),
        ("pp_partition: [1, 0]", "line 1: setting pp_partition.1"),
        ("n: 1\ndtype: auto\nn: 2", "line 3: n is given twice"),
        ("max_batch_size: yes", "must not be true or false"),
        ("max_tokens: 64", "belongs under kv_cache_config"),
        ("kv_cache_config: {disk_cache_path: x}", "needs disk_cache_size"),
        ("- a", "name: value"),
    ],
)
def test_a_wrong_file_names_the_cause(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(StartupError, match=message):
        read_settings("m", str(tmp_path / "c.yaml"))


@pytest.mark.parametrize(
    ("text", "size"), [("2e9", 2 * 10**9), ("1.5GB", 15 * 10**8), ("2 GiB", 2**31), ("7", 7)]
)
def test_a_file_can_name_the_model_and_sizes_have_several_forms(tmp_path, text, size):
    (tmp_path / "c.yaml").write_text(f"model: m\nkv_cache_config:\n  host_cache_size: {text}")
    settings = read_settings(None, str(tmp_path / "c.yaml"), kv_cache_max_attention_window="64,128")
    pool = settings.kv_cache_config
    assert (settings.model, pool.host_cache_size, pool.max_attention_window) == ("m", size, [64, 128])


def test_a_worker_whose_pipe_closes_ends_no_process_group_but_its_own(small_model):
    orders = {"log_level": "error", "keys": [], "label": "", "cores": [], "name": "m", "grace": 0}
    orders["seat"] = ALONE
    with socket.create_server(("127.0.0.1", 0)) as listener:
        orders |= {"listener": listener.fileno(), "settings": {"model": str(small_model)}}
        shell = subprocess.run(
            ["sh", "-c", '"$0" -m samebits worker; echo "survived $?"', sys.executable],
            input=json.dumps(orders) + "\n",
            pass_fds=[listener.fileno()],
            start_new_session=True,
            capture_output=True,
            text=True,
            timeout=60,
        )
    assert shell.stdout == "survived 137\n"


@pytest.mark.parametrize("command", [("serve", "m", "--port", 0), ("disaggregated", "-c", "absent.yaml")])
@pytest.mark.parametrize("kind", ["api", "admin"])
def test_an_empty_key_is_refused(command, kind):
    variable = f"SAMEBITS_{kind.upper()}_KEY"
    assert f"{variable} is empty" in one_line(samebits(*command, env=os.environ | {variable: ""}), 1)
    assert f"--{kind}_key is empty" in one_line(samebits(*command, f"--{kind}_key", ""), 1)


def test_a_key_that_nobody_could_send_is_refused_and_not_shown():
    line = one_line(samebits("serve", "m", env=os.environ | {"SAMEBITS_API_KEY": "secret\n"}), 1)
    assert ("line break" in line, "secret" in line) == (True, False)


def test_an_empty_cluster_key_gives_way_to_a_random_one(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CLUSTER_KEY", "")
    assert ClusterKey(tmp_path / "a").bearer != ClusterKey(tmp_path / "b").bearer


@pytest.mark.parametrize(
    ("arguments", "ending"),
    [
        ("serve --model m", "MODEL is an argument, with no flag before it"),
        ("chat --model=m", "MODEL is an argument, with no flag before it"),
        ("verify --url u", "URL is an argument, with no flag before it"),
        ("serve m --max_num_token 9", "did you mean --max_num_tokens?"),
        ("serve m --max-model-len 9", "did you mean --max_seq_len?"),
        ("serve m --max-num-seqs 9", "did you mean --max_batch_size?"),
        ("serve m --no-kv-cache-block-reuse", "did you mean --no_kv_cache_enable_block_reuse?"),
        ("serve m --lora_confg x", "no flag --lora_confg"),  # The nearest would only be refused.
    ],
)
def test_an_unknown_flag_gets_only_a_hint_that_helps(arguments, ending):
    assert one_line(samebits(*arguments.split()), 2).endswith(ending)


@pytest.mark.parametrize(
    ("name", "hint"),
    [("reasoning_effort", ""), ("input", ""), ("maxTokens", "max_tokens"), ("TOP-P", "top_p")],
)
def test_only_a_near_name_is_suggested(name, hint):
    assert suggest(name, ChatRequest.model_fields) == (hint and f"; did you mean {hint}?")


def test_a_value_that_a_flag_replaces_is_not_blamed_on_the_file(tmp_path):
    (tmp_path / "c.yaml").write_text("kv_cache_config:\n  max_tokens: 64")
    with pytest.raises(StartupError, match=r"^setting kv_cache_config\.max_tokens: must be greater"):
        read_settings("m", str(tmp_path / "c.yaml"), kv_cache_max_tokens="0")


def test_only_plain_digits_are_a_number(tmp_path):
    (tmp_path / "c.yaml").write_text("max_batch_size: 010\nrevision: 0123456\ntokenizer_revision: 2024-01-02")
    settings = read_settings("m", str(tmp_path / "c.yaml"))
    assert (settings.max_batch_size, settings.revision, settings.tokenizer_revision) == (
        10,
        "0123456",
        "2024-01-02",
    )


def test_a_wrong_file_for_the_router_is_named_with_its_line(tmp_path):
    (tmp_path / "c.yaml").write_text("port: 0\ngeneration_servers:\n  urls: [nowhere]")
    line = one_line(samebits("disaggregated", "-c", "c.yaml", cwd=tmp_path), 1)
    assert line == "samebits: c.yaml, line 3: generation_servers.urls: 'nowhere' is not host:port"
