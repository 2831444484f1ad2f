import contextlib
import re

import yaml
from live_servers import ADMIN, ADMIN_KEY, serving
from manual.pages import runs
from manual.shell import answer, at, settings_of, swap
from support import MODEL, ids

KEY = "a-key"
FROM_FILE = "sh: samebits serve --config FILE.yaml"


@runs(command=f"sh: samebits serve (MODEL|{MODEL})( --port 8000)?")
def test_serve(shell, expected, command):
    with shell.serving(command.replace("MODEL", MODEL)) as server:
        assert answer(server) == expected
        assert "samebits playground" in server.http.get("/").text


@runs(command=r'sh: make serve MODEL=\.\.\. ARGS="--port 8001"')
def test_make_serve_takes_a_model_and_flags(clone, small_model, command):
    with clone.serving(swap(command, "...", small_model)) as server:
        assert settings_of(server)["model"] == str(small_model)
        assert server.port not in (8000, 8001)


@runs(command=f"sh: samebits serve {MODEL} --prefill_workers 1 --decode_workers 2")
def test_workers_on_one_machine(shell, expected, command):
    with shell.serving(command) as router:
        assert answer(router) == expected
        assert (router.metric("workers_healthy"), router.metric("handoffs_total")) == (3, 1)


def on_loopback(text):
    return swap(text, "0.0.0.0", "127.0.0.1")


@runs(
    serve="sh: samebits serve MODEL --host 0.0.0.0 --api_key KEY --config worker.yaml",
    worker_file="yaml: cache_transceiver_config: .*",
    route=r"sh: samebits disaggregated -c (router.yaml --api_key KEY|FILE)",
    router_file="yaml: hostname: .*",
)
def test_workers_across_machines(shell, small_model, small_server, serve, worker_file, route, router_file):
    """Every machine is this one. A router with no key is for workers with none."""
    shell.variables["SAMEBITS_CLUSTER_KEY"] = "sixteen letters or more"
    shell.write("worker.yaml", swap(on_loopback(worker_file), "prefill-1.example", "127.0.0.1"))
    serve = swap(on_loopback(serve), "MODEL", small_model)
    serve = swap(serve, "--api_key KEY", f"--api_key {KEY}" if "KEY" in route else "")
    with contextlib.ExitStack() as stack:
        for address in re.findall(r"[\w-]+\.example:8000", router_file):
            worker = stack.enter_context(shell.serving(serve, KEY))
            router_file = swap(router_file, address, f"127.0.0.1:{worker.port}")
        shell.write("router.yaml", swap(on_loopback(router_file), "port: 8000", "port: 0"))
        with shell.serving(route.replace("FILE", "router.yaml").replace("KEY", KEY), KEY) as router:
            assert answer(router, prompt=ids(200)) == answer(small_server, prompt=ids(200))
            assert (router.metric("workers_healthy"), router.metric("handoffs_total")) == (3, 1)


@contextlib.contextmanager
def configured(shell, command, text, model=MODEL):
    shell.write("FILE.yaml", f"model: {model}\n{text}")
    with shell.serving(command) as server:
        yield server


@runs(command=FROM_FILE, text="settings yaml: .*")
def test_a_file_of_settings(shell, expected, command, text):
    values = yaml.safe_load(text)
    with configured(shell, command, text) as server:
        assert answer(server) == expected
        settings = settings_of(server)
    for key, value in values.items():
        assert settings[key] == (settings[key] | value if isinstance(value, dict) else value)


@runs(command=FROM_FILE, text="yaml: speculative_config: .*")
def test_a_draft_model(shell, expected, command, text):
    with configured(shell, command, text) as server:
        assert answer(server) == expected
        assert settings_of(server)["speculative_config"]["speculative_model"] == MODEL


@runs(command=FROM_FILE, text="yaml: kv_cache_config: .* disk_cache_path: /var/cache/samebits")
def test_cache_tiers(shell, expected, command, text):
    with configured(shell, command, swap(text, "/var/cache", shell.folder)) as server:
        assert answer(server) == expected
        assert settings_of(server)["kv_cache_config"]["host_cache_size"] == 4 * 2**30
        assert list(shell.folder.glob("samebits/samebits-kv-*/*"))


@runs(command="sh: curl localhost:8000/update_weights .*")
def test_an_update(shell, small_model, command):
    shell.variables["SAMEBITS_ADMIN_KEY"] = ADMIN_KEY
    with serving(small_model, *ADMIN) as server:
        shell.run(at(server, swap(command, "/checkpoints/step_7", small_model)))
        (choice,) = server.complete(prompt="Hi", max_tokens=1, return_token_ids=True)["choices"]
    assert choice["weight_versions"] == ["7"]
