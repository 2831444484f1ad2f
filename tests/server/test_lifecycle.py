import openai
import pytest
from live_servers import serving
from support import P5, eventually

pytestmark = pytest.mark.usefixtures("single_threaded")


def open_stream(server, max_tokens):
    request = {"model": "m", "prompt": P5, "max_tokens": max_tokens, "extra_body": {"ignore_eos": True}}
    stream = server.openai.completions.create(**request, stream=True, stream_options={"include_usage": True})
    next(stream)
    return stream


def test_sigterm_fails_health_finishes_streams_and_exits(model):
    with serving(model, "--shutdown_grace", "200") as server:
        finite, endless = open_stream(server, 100), open_stream(server, 8000)
        server.process.terminate()
        eventually(lambda: server.http.get("/health").status_code == 503)
        assert server.post({"prompt": P5, "stream": True}).status_code == 503
        assert list(finite)[-1].usage.completion_tokens == 100
        endless.close()
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log


def test_a_stream_that_outlasts_the_grace_gets_an_error(model):
    with serving(model, "--shutdown_grace", "0.1") as server:
        stream = open_stream(server, 8000)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shut down"):
            list(stream)
        assert server.process.wait(60) == 0
