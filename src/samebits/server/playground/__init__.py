"""The playground: one static page, served by a worker and by the router."""

from fastapi import APIRouter

from samebits.server.playground import gauges, page

PATHS = frozenset(page.FILES)  # Open without a key, since the page asks for one.

routes = APIRouter(include_in_schema=False)
routes.include_router(page.routes)
routes.include_router(gauges.routes)
