"""The live figures of the page. A router has no KV of its own, so it adds up its workers'."""

from fastapi import APIRouter, Request

from samebits.server.served import served

_FIGURES = {
    "samebits_kv_cache_used_blocks": "used_blocks",
    "samebits_kv_cache_cached_blocks": "cached_blocks",
    "samebits_kv_cache_max_blocks": "max_blocks",
    "samebits_requests_running": "running",
    "samebits_requests_waiting": "waiting",
    "samebits_preemptions_total": "preemptions",
}

routes = APIRouter()


@routes.get("/playground/gauges")
async def gauges(request: Request) -> dict[str, int]:
    engines = await served(request).engine_metrics()
    sums = dict.fromkeys(_FIGURES.values(), 0)
    for sample in (sample for families in engines for family in families for sample in family.samples):
        if sample.name in _FIGURES:
            sums[_FIGURES[sample.name]] += int(sample.value)
    return sums | {"workers": len(engines), "workers_ready": sum(map(bool, engines))}
