"""A light client of OpenAI's API. Each way in which a server can let it down is an error of one line."""

import contextlib
import json
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import aiohttp

from samebits.errors import RequestError, StartupError

type Body = dict[str, Any]  # Of a request to /v1/completions, or with `messages` to /v1/chat/completions.

_STREAM_END = re.compile(rb'\[DONE\]|"finish_reason":\s*"')  # Some servers send only one of them.
_ERROR_KEY = re.compile(rb'(?<!\\)"error"\s*:')


class NoAnswerError(RequestError, ConnectionError):
    """The server could not be reached, hung up or stayed silent."""


class RefusedError(RequestError):
    """The server will not do what was asked. One that is only busy or broken raises a plain RequestError."""


class KeyRefusedError(RequestError):
    """The server wants a key, or another one."""


@dataclass(frozen=True)
class Endpoint:
    url: str  # The server's root, its /v1, or a route under that.
    api_key: str | None = field(default=None, repr=False)
    model: str | None = None  # By default, the first that the server lists.
    timeout: float = 900  # Seconds of silence.

    @property
    def root(self) -> str:
        return re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", self.url, count=1)


class Piece(NamedTuple):
    at: float  # When it arrived, by `time.perf_counter`.
    data: bytes


@dataclass
class Response:
    is_stream: bool
    reads: list[Piece]

    @property
    def content(self) -> bytes:
        return b"".join(read.data for read in self.reads)

    @cached_property
    def events(self) -> list[Piece]:
        """The JSON texts of the reply: one, unless it is a stream."""
        if not self.is_stream:
            return [Piece(read.at, self.content) for read in self.reads[-1:]]
        events, rest = [], b""
        for at, data in self.reads:
            *lines, rest = (rest + data).split(b"\n")
            events += [Piece(at, line[5:].strip()) for line in lines if line.startswith(b"data:")]
        return [event for event in events if event.data not in (b"[DONE]", b"")]


class Client:
    def __init__(self, endpoint: Endpoint, session: aiohttp.ClientSession) -> None:
        self.endpoint, self.model, self._session = endpoint, endpoint.model, session

    async def generate(self, body: Body) -> Response:
        """Its events are left unparsed, since this may share the server's cores."""
        usage = {"stream_options": {"include_usage": True}} if body.get("stream") else {}
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        response = await self._call("POST", path, {"model": self.model} | usage | body)
        for _, data in response.events:
            if _ERROR_KEY.search(data) and parse_object(data).get("error"):
                raise RequestError(f"{self.endpoint.root} failed in mid-answer: {_complaint(data)}")
        if response.is_stream and not _STREAM_END.search(response.content):
            raise NoAnswerError(f"{self.endpoint.root} ended a stream in mid-answer")
        return response

    async def find_model(self) -> str:
        try:
            cards = await self._list_models()
        except RefusedError as error:
            raise RequestError(f"{error}; check the URL, or give --model") from None
        match cards:
            case [{"id": str(name)}, *_]:
                return name
        raise RequestError(f"{self.endpoint.root}/v1/models lists no model; check the URL, or give --model")

    async def find_context(self) -> int | None:
        """The model's limit on prompt and answer together, if the server lists it as vLLM does."""
        with contextlib.suppress(RequestError):  # With --model, a server need not have a list.
            for card in await self._list_models():
                match card:
                    case {"id": self.model, "max_model_len": int(length)} if length > 0:
                        return length
        return None

    async def _list_models(self) -> list[Any]:
        cards = parse_object((await self._call("GET", "/v1/models")).content).get("data")
        return cards if isinstance(cards, list) else []

    async def _call(self, method: str, path: str, body: Body | None = None) -> Response:
        url = self.endpoint.root + path
        try:
            async with self._session.request(method, url, json=body, allow_redirects=False) as reply:
                reads = [Piece(time.perf_counter(), data) async for data in reply.content.iter_any()]
        except TimeoutError:
            raise NoAnswerError(f"{url} was silent for {self.endpoint.timeout:g} s") from None
        except aiohttp.ClientConnectorError as error:
            raise NoAnswerError(f"cannot reach {self.endpoint.root}: {_brief(error.os_error)}") from None
        except aiohttp.InvalidURL:
            raise StartupError(f"{self.endpoint.url} is not a valid URL") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise NoAnswerError(f"{url} gave no whole HTTP reply: {_brief(error)}") from None
        response = Response(reply.content_type == "text/event-stream", reads)
        if reply.status >= 300:
            cause = f"see {reply.headers.get('Location')}" if reply.status < 400 else response.content
            raise self._failure(reply.status, f"{url} answered {reply.status}: {_complaint(cause)}")
        return response

    def _failure(self, status: int, message: str) -> RequestError:
        if status in (401, 403):
            advice = "check the key" if self.endpoint.api_key else "give --api_key"
            return KeyRefusedError(f"{message} ({advice})")
        is_passing = status in (408, 429) or (status >= 500 and status != 501)
        return (RequestError if is_passing else RefusedError)(message)


@contextlib.asynccontextmanager
async def connect(endpoint: Endpoint) -> AsyncIterator[Client]:
    if not is_url(endpoint.url):
        raise StartupError(f"{endpoint.url} is not a URL such as http://127.0.0.1:8000")
    if re.match(r"\w+://[^/]*@", endpoint.url):  # Reports and errors repeat the URL.
        raise StartupError("the URL must not hold a user or password; give --api_key")
    if not (endpoint.api_key or "").isprintable():
        raise StartupError("the API key holds a line break, or another character that is not visible")
    async with aiohttp.ClientSession(
        # llama.cpp closes a connection after a stream without saying so, which would fail the next request.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=endpoint.timeout, sock_read=endpoint.timeout),
        headers={"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else None,
    ) as session:
        client = Client(endpoint, session)
        client.model = client.model or await client.find_model()
        yield client


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def parse_object(data: bytes | str) -> dict[str, Any]:
    """Empty if it is not a JSON object."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(data), dict):
            return parsed
    return {}


def _complaint(data: bytes | str) -> str:
    match parse_object(data):
        case {"error": {"message": cause}} | {"message": cause} | {"error": cause} | {"detail": cause}:
            return _brief(cause)
    return _brief(data.decode(errors="replace") if isinstance(data, bytes) else data)


def _brief(cause: object) -> str:
    return " ".join(str(cause).split())[:200]
