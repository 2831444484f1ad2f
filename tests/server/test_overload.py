import contextlib
import re
import socket

from live_servers import open_request, serving
from support import P5, eventually

from samebits import LLM
from samebits.server.admission import MAX_UNREAD_ENTRIES

ENDLESS = {"prompt": P5, "max_tokens": 8000, "ignore_eos": True, "stream": True}


def test_a_full_queue_gives_429_until_there_is_room(model):
    with serving(model, max_batch_size=1, max_queued_requests=2) as server:
        running = open_request(server, ENDLESS)
        assert running.getresponse().read(1)
        queued = [open_request(server, ENDLESS) for _ in range(2)]
        eventually(lambda: server.metric("requests_waiting") == 2)
        refusal = server.post(ENDLESS)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        assert "max_queued_requests" in refusal.json()["error"]["message"]
        assert server.metric("request_refused_total") == 1
        queued[0].close()
        eventually(lambda: server.metric("requests_waiting") == 1)
        reply = server.complete(
            prompt=P5, max_tokens=2, priority=1, ignore_eos=True, return_perf_metrics=True
        )
        assert (
            0 < reply["timings"]["started"] < reply["timings"]["first_token"] < reply["timings"]["finished"]
        )


def test_the_bound_is_generous_and_spares_python(small_model):
    with LLM(small_model) as llm:
        assert llm.args.max_queued_requests > 8192
    with LLM(small_model, max_batch_size=1, max_queued_requests=1) as llm:
        assert len(llm.generate([P5] * 20, {"max_tokens": 1})) == 20


def test_a_client_that_stops_reading_holds_no_kv_and_stalls_nobody(small_model):
    body = ENDLESS | {"max_tokens": 3000, "logprobs": 100, "n": 2}
    with serving(small_model) as server, contextlib.closing(open_request(server, body)) as stalled:
        stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        eventually(lambda: server.metric("generation_tokens_total") > MAX_UNREAD_ENTRIES // 101, 120)
        eventually(lambda: server.metric("kv_cache_used_blocks") == 0, 120)
        assert server.complete(prompt=P5, max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
        # Its events are still unwritten, so they wait as records and not in a growing buffer.
        assert server.metric("e2e_request_latency_seconds_count") <= 1
        assert stalled.getresponse().read().count(b"data: ") > 1000
        eventually(lambda: server.metric("e2e_request_latency_seconds_count") == 2)
        assert server.metric("generation_tokens_total") == 6003


def test_no_log_line_holds_a_prompt_a_token_or_a_key(model, tmp_path):
    pool = {"max_tokens": 64, "disk_cache_size": "20MB", "disk_cache_path": str(tmp_path)}
    with serving(model, "--log_level", "debug", key="zebra-key", kv_cache_config=pool) as server:
        body = {
            "prompt": "zebra " * 9,
            "logit_bias": {"24693": 100},
            "cache_salt": "zebra",
            "n": 3,
            "stop": "zebras",
        }
        token = server.complete(**body, max_tokens=1)["choices"][0]["text"]
        server.stream(**body, max_tokens=40)
        server.post(body | {"zebra": "zebra"})
        server.post({"messages": [{"role": "zebra", "content": "zebra"}]})
        server.http.get("/zebra?zebra", headers={"Authorization": "Bearer zebra-guess"})
        server.process.terminate()
        server.process.wait()
        assert server.log.count("tokens in") == 2
        assert not re.search(rf"zebra|\b24693\b|{token.strip()}", server.log.replace(server.url, ""))
