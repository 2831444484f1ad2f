"""Downloads from a mock hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from samebits import LLM, StartupError
from samebits.models.checkpoint import find_weight_files
from samebits.models.files import ModelFiles

REPOSITORY = "owner/model"
COMMIT = "c" * 40


class HubHandler(BaseHTTPRequestHandler):
    """Speaks HTTP/1.0, so each request opens a connection."""

    def do_HEAD(self):
        path, files = self.path.partition("?")[0], self.server.files
        if "/tree/" in path:
            entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
            body = json.dumps(entries).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": REPOSITORY, "sha": COMMIT}).encode()
        else:
            body = files[path.partition(f"/resolve/{COMMIT}/")[2]]
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub_files(tmp_path, monkeypatch):
    """The files of the mock hub's one repository, by name. The cache starts empty."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files = {}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server.files
        server.shutdown()


def list_files(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


def test_a_hub_id_downloads_with_very_large_timeouts_and_then_loads_offline(hub_files, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1_500_000_000)
    expected = {"config.json", "added_tokens.json", "chat_template.json", "adapter_config.json"}
    expected |= {"additional_chat_templates/tool_use.jinja", "model.safetensors"}
    hub_files |= {name: name.encode() for name in (*expected, "pytorch_model.bin", "onnx/config.json")}
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        files = ModelFiles(REPOSITORY)
        assert files.require("model.safetensors")[0].read_text() == "model.safetensors"
        assert list_files(files.folder) == expected


INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": {"a": "shard.safetensors"}}).encode()}


@pytest.mark.parametrize("names", [["shard.safetensors"], ["model.safetensors", "shard.safetensors"]])
def test_only_the_weight_file_with_precedence_is_downloaded(hub_files, monkeypatch, names):
    hub_files |= INDEX | {name: name.encode() for name in names}
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        files = ModelFiles(REPOSITORY)
        assert [path.name for path in find_weight_files(files, None)] == names[:1]
        assert list_files(files.folder) == {*INDEX, names[0]}


def test_a_cache_without_a_listing_loads_offline(hub_files, monkeypatch, tmp_path):
    hub_files |= INDEX | {"shard.safetensors": b"shard"}
    expected = find_weight_files(ModelFiles(REPOSITORY), None)
    shutil.rmtree(next(tmp_path.rglob("trees")))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(shutil.move(tmp_path / "cache", tmp_path / "moved")))
    assert [path.name for path in find_weight_files(ModelFiles(REPOSITORY), None)] == [expected[0].name]


def test_a_pickled_checkpoint_is_refused_without_a_download(hub_files):
    hub_files |= {"config.json": b"{}", "pytorch_model.bin": b"pickle"}
    files = ModelFiles(REPOSITORY)
    with pytest.raises(StartupError, match=r"pytorch_model\.bin is not loaded"):
        find_weight_files(files, None)
    assert list_files(files.folder) == {"config.json"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "has no tokenizer.json"),
        ({"device": "cuda", "quantization": "int8"}, "runs only on the CPU"),
        ({"skip_tokenizer_init": True, "kv_cache_config": {"max_tokens": 10**12}}, "GiB"),
    ],
)
def test_a_tied_model_is_validated_before_its_weights_are_downloaded(hub_files, settings, message):
    config = {"model_type": "gpt2", "vocab_size": 64, "n_embd": 32, "n_head": 2, "n_layer": 1}
    hub_files |= {"config.json": json.dumps(config).encode(), "model.safetensors": b"weights"}
    with pytest.raises(StartupError, match=message):
        LLM(REPOSITORY, **settings)
    assert list_files(ModelFiles(REPOSITORY).folder) == {"config.json"}
