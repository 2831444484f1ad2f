"""Keys, the address that a server listens on, and web pages of other origins."""

import hmac
import socket
from unittest import mock

import pytest
from click.testing import CliRunner
from live_servers import routing, serving
from support import MESSAGES, P5, TRANSFERS

from samebits import StartupError
from samebits.cli import disaggregated, listening, serve
from samebits.server.keys import Keys, is_among
from samebits.transfer.cluster_key import ClusterKey

pytestmark = pytest.mark.usefixtures("single_threaded")

API, ADMIN, CLUSTER = "api-6f1c0d", "admin-93be72", "cluster-55a8e4-0c17"
BODY = {"prompt": P5, "max_tokens": 1}


@pytest.fixture(scope="module", autouse=True)
def environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SAMEBITS_CLUSTER_KEY", CLUSTER)
        patch.setenv("SAMEBITS_ALLOWED_HOSTS", "https://ui.example.org:3000/, Lab.example.org")
        yield


@pytest.fixture(scope="module")
def keyless(small_model):
    with (
        serving(small_model, "--admin_key", ADMIN) as worker,
        routing([], [worker], "--admin_key", ADMIN) as router,
    ):
        yield {"worker": worker, "router": router}


@pytest.fixture(params=["worker", "router"])
def front(keyless, request):
    return keyless[request.param]


def send(server, headers, method="POST", path="/v1/completions", **options):
    headers = {name: value.replace("PORT", str(server.port)) for name, value in headers.items()}
    return server.http.request(method, path, headers=headers, **options)


PROXIED = {"X-Forwarded-For": "192.0.2.7"}
REFUSED = {
    "another site": {"Origin": "https://evil.example", "Sec-Fetch-Site": "cross-site"},
    "an old browser": {"Origin": "http://evil.example"},
    "another port": {"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"},
    "a sandboxed frame": {"Origin": "null"},
    "rebinding": {"Host": "evil.example:PORT", "Origin": "http://evil.example:PORT"},
    "rebinding without an origin": {"Host": "evil.example:PORT"},
    "rebinding that looks local": {"Host": "127.0.0.1.localhost.evil.example:PORT"},
    "rebinding that acts the proxy": {"Host": "evil.example:PORT", "Origin": "http://evil.example:PORT"}
    | PROXIED,
    "rebinding to a forwarded port": {"Host": "evil.example:9", "Origin": "http://evil.example:9"} | PROXIED,
}
SERVED = {
    "no browser": {},
    "the playground": {"Origin": "http://127.0.0.1:PORT", "Sec-Fetch-Site": "same-origin"},
    "localhost": {"Host": "localhost:PORT", "Origin": "http://localhost:PORT"},
    "IPv6": {"Host": "[::1]:PORT", "Origin": "http://[::1]:PORT"},
    "a container": {"Host": "host.docker.internal:PORT"},
    "an extension": {"Origin": "chrome-extension://abc", "Sec-Fetch-Site": "none"},
    "a bare proxy": {"Host": "llm.example.org"},
    "a page, with the Host kept": {"Host": "llm.example.org", "Origin": "https://llm.example.org"} | PROXIED,
    "a page, with the Host rewritten": {"Origin": "https://llm.example.org", "Sec-Fetch-Site": "same-origin"},
    "a proxy that grants CORS": {"Origin": "https://app.example.org", "Sec-Fetch-Site": "same-site"}
    | PROXIED,
    "an allowed origin": {"Origin": "https://ui.example.org", "Sec-Fetch-Site": "cross-site"},
    "an allowed name": {"Host": "lab.example.org:PORT", "Origin": "http://lab.example.org:PORT"},
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_page_of_another_origin_is_refused(front, case):
    text = {"Content-Type": "text/plain"}
    for response in (
        send(front, REFUSED[case], json=BODY),
        send(front, REFUSED[case] | text, content="{}"),
        send(front, REFUSED[case] | {"Authorization": f"Bearer {ADMIN}"}, path="/resume"),
    ):
        assert (response.status_code, response.json()["error"]["code"]) == (403, "forbidden_origin")
        assert "SAMEBITS_ALLOWED_HOSTS" in response.text


@pytest.mark.parametrize("case", SERVED)
def test_other_callers_are_served(front, case):
    assert send(front, SERVED[case], json=BODY).status_code == 200


def test_a_page_can_neither_read_nor_get_leave_to_post(front):
    assert send(front, REFUSED["rebinding without an origin"], "GET", "/server_info").status_code == 403
    assert (
        send(front, REFUSED["another site"] | PROXIED, path="/resume").json()["error"]["code"]
        == "forbidden_origin"
    )
    for method in ("GET", "OPTIONS"):
        assert (
            "access-control-allow-origin"
            not in send(front, REFUSED["another site"], method, "/health").headers
        )
    assert send(front, {"Content-Type": "text/plain"}, content='{"prompt": "a"}').status_code == 400


@pytest.mark.parametrize("path", ["/pause", "/pause%0A", "/pause/", "//pause", "/%70ause", "/v1/..%2Fpause"])
def test_no_spelling_of_a_control_gets_past_its_key(front, path):
    assert front.http.post(front.url + path).status_code in (307, 401, 404)
    assert not front.http.get("/server_info").json()["paused"]


def test_no_key_is_shown_or_logged(small_model):
    flags = ("--admin_key", ADMIN, "--log_level", "debug")
    with (
        serving(small_model, *flags, key=API, **TRANSFERS) as worker,
        routing([], [worker], *flags, key=API) as router,
    ):
        shown = ""
        for server in (worker, router):
            for key in (API, ADMIN, API + "x"):
                headers = {"Authorization": f"Bearer {key}"}
                paths = server.http.get("/openapi.json").json()["paths"]
                for method, path in [(verb, route) for route in paths for verb in paths[route]]:
                    body = {"messages": MESSAGES, "max_tokens": 1} if method == "post" else None
                    response = server.http.request(method, path, headers=headers, json=body)
                    shown += f"{response.headers}{response.text}"
            assert send(server, {"Host": "gpu.example.org:PORT"}, json=BODY).status_code == 200
        shown += worker.log + router.log + repr(Keys(API, ADMIN, CLUSTER))
    assert all(sign in shown for sign in ("cluster_id", "invalid_api_key", "tokens in"))
    assert [key for key in (API, ADMIN, CLUSTER, ClusterKey(None).bearer) if key in shown] == []


def test_a_refusal_is_logged(front):
    send(front, {"X-Request-Id": "refused-7"}, json={"zzz": 1})
    assert "Request refused-7 got 400" in front.log


def test_keys_are_compared_in_constant_time():
    with mock.patch("hmac.compare_digest", wraps=hmac.compare_digest) as compare:
        assert is_among("é".encode().decode("latin-1"), ["a longer key", None, "é"])
        assert not is_among("", ["key\udcff", None])
        assert [tuple(map(len, call.args)) for call in compare.call_args_list] == [(32, 32)] * 3
        compare.return_value = False
        assert not is_among("key", ["key"])


@pytest.fixture
def bind(monkeypatch):
    """No socket is ever made."""
    monkeypatch.setattr(socket, "create_server", create := mock.Mock())
    return create


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.7"])
def test_an_address_beyond_loopback_is_not_opened_without_leave(bind, host):
    with pytest.raises(StartupError, match=r"--api_key.*--allow_keyless"):
        listening.listen(host, 8000, may_be_public=False)
    bind.assert_not_called()
    assert listening.listen(host, 8000, may_be_public=True) is bind.return_value


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost"])
def test_loopback_needs_no_key(bind, host):
    assert listening.listen(host, 8000, may_be_public=False) is bind.return_value


@pytest.mark.parametrize(
    ("flags", "listens"),
    [([], False), (["--admin_key", "k"], False), (["--api_key", "k"], True), (["--allow_keyless"], True)],
)
def test_both_commands_need_a_key_or_the_flag(bind, monkeypatch, tmp_path, flags, listens):
    bind.side_effect = OSError("this test binds nothing")
    (path := tmp_path / "router.yaml").write_text(
        "{hostname: 0.0.0.0, generation_servers: {urls: ['127.0.0.1:1']}}"
    )
    for module, command, arguments in (
        (serve, serve.serve, ["model", "--host", "0.0.0.0"]),
        (disaggregated, disaggregated.disaggregated, ["-c", str(path)]),
    ):
        monkeypatch.setattr(module, "prepare_process", mock.Mock())
        error = CliRunner().invoke(command, arguments + flags).exception
        assert ("binds nothing" if listens else "--allow_keyless") in str(error)
