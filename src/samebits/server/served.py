"""What stands behind the routes: a worker's engine, or a router's fleet."""

from typing import TYPE_CHECKING, Any, Protocol

from fastapi import Request
from prometheus_client import CollectorRegistry, Metric

if TYPE_CHECKING:
    from samebits.server.controls import Control


class Served(Protocol):
    draining: bool
    num_open: int
    registry: CollectorRegistry

    async def start(self) -> None: ...

    async def stop(self) -> None:
        """End the requests that are still open with an error."""

    async def control(self, control: Control) -> Any:
        """Controls take effect in the order in which they arrive. The answer is the state after this one."""

    async def engine_metrics(self) -> list[list[Metric]]:
        """Those of each engine. One that is out of service has none."""


def served(request: Request) -> Served:
    service: Served = request.app.state.service
    return service
