"""Keeps web pages from driving a server that their visitor's browser can reach.

A page can post to any address, though it cannot read the answer. It can also point its own name at this
machine (DNS rebinding), which makes it of the same origin. Browsers send `Origin` with every POST, and
let no page set that, `Host` or `Sec-Fetch-Site`.
"""

import functools
import ipaddress
import os
import re
import socket

from starlette.datastructures import Headers
from starlette.types import Scope

from samebits.server.bodies import is_json

ALLOWED_HOSTS = "SAMEBITS_ALLOWED_HOSTS"

_AUTHORITY = re.compile(r"(.*?)(?::(\d{1,5}))?", re.DOTALL)
# Nobody can register these: IP addresses, names without a dot, and the domains kept for local use.
_LOCAL_NAME = re.compile(r"[\d.]+|\[.*\]|[^.]*|.*\.(localhost|local|internal|home\.arpa)")
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")


class Origins:
    def __init__(self, has_api_key: bool) -> None:
        self._has_api_key = has_api_key
        entries = os.environ.get(ALLOWED_HOSTS, "").lower().replace(",", " ").split()
        self._allowed = {_split(entry.rpartition("://")[2].rstrip("/"))[0] for entry in entries}
        self._own_name = socket.gethostname().lower()

    def objection(self, scope: Scope, headers: Headers) -> str | None:
        origin, host = headers.get("origin", "").lower(), headers.get("host", "").lower()
        if origin and scope["method"] not in ("GET", "HEAD") and self._is_foreign(origin, host, headers):
            return (
                f"a web page from {origin:.200} may not use this server; to let it, name its host in "
                f"{ALLOWED_HOSTS}, and grant CORS in a proxy"
            )
        # A rebound page does not know the key.
        if not self._has_api_key and self._may_be_rebound(origin, host, scope, headers):
            return (
                f"the Host {host:.200} could be a web page's own name (DNS rebinding); use localhost "
                f"or an IP address, or set --api_key or {ALLOWED_HOSTS}"
            )
        return None

    def _is_foreign(self, origin: str, host: str, headers: Headers) -> bool:
        scheme, _, authority = origin.partition("://")
        is_page = scheme in ("http", "https", "null")  # Extensions and desktop apps have their own schemes.
        if not is_page or _split(authority)[0] in self._allowed:
            return False
        if is_json(headers) and _is_proxied(headers):
            return False  # For JSON, a browser asks another origin first. Only the proxy can have said yes.
        if site := headers.get("sec-fetch-site"):  # It stays true if a proxy rewrites the Host.
            return site != "same-origin"
        return not authority or authority not in (host, headers.get("x-forwarded-host"))

    def _may_be_rebound(self, origin: str, host: str, scope: Scope, headers: Headers) -> bool:
        name, port = _split(host)
        if _LOCAL_NAME.fullmatch(name) or name == self._own_name or name in self._allowed:
            return False
        address, own_port = scope["server"]
        if origin.startswith("http:") or origin == "null":  # Without a certificate, there is no https.
            return True  # A page can forge a proxy's headers.
        return port == own_port and ipaddress.ip_address(address).is_loopback and not _is_proxied(headers)


@functools.lru_cache(maxsize=16)
def _split(authority: str) -> tuple[str, int]:
    match = _AUTHORITY.fullmatch(authority)
    assert match
    return match[1], int(match[2] or 80)


def _is_proxied(headers: Headers) -> bool:
    return any(name in headers for name in _PROXY_HEADERS)
