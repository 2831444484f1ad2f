"""The files of the page, as they lie in the package."""

from pathlib import Path

from fastapi import APIRouter, Request, Response

_STATIC = Path(__file__).with_name("static")
# Not from `mimetypes`, whose answers vary with the machine; a browser refuses a module of the wrong type.
_TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript", ".svg": "image/svg+xml"}
FILES = {
    "/" if path.name == "index.html" else f"/playground/{path.name}": path
    for path in _STATIC.iterdir()
    if path.suffix in _TYPES
}

# The page holds a key and shows what a model wrote. So it may reach only this server, and no string can
# become markup or script.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # Or an upgrade could mix old modules with new ones.
}

routes = APIRouter()


async def serve_file(request: Request) -> Response:
    path = FILES[request.scope["path"]]
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix])


for _url in FILES:
    routes.add_api_route(_url, serve_file, methods=["GET", "HEAD"])
