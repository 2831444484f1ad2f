// The live figures of the engine.

import { get } from "./api.js";
import { byId, count } from "./dom.js";

const INTERVAL_MS = 400;

export async function watchGauges(isWanted) {
  for (;;) {
    if (isWanted() && !document.hidden) await get("playground/gauges").then(show, showFailure);
    await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
  }
}

function show(gauges) {
  const percent = (blocks) => (100 * blocks) / (gauges.max_blocks || 1);
  byId("engine").classList.remove("stale");
  const isAlone = gauges.workers === 1 && gauges.workers_ready === 1;
  byId("status").textContent = isAlone ? "live" : `${gauges.workers_ready} of ${count(gauges.workers, "worker")}`;
  byId("kv").textContent = `${percent(gauges.used_blocks).toFixed(0)}% in use`;
  byId("kv-used").style.width = `${percent(gauges.used_blocks)}%`;
  byId("kv-cached").style.width = `${percent(gauges.cached_blocks)}%`;
  byId("kv-detail").textContent =
    `${gauges.used_blocks} of ${count(gauges.max_blocks, "block")}, ${gauges.cached_blocks} cached`;
  for (const name of ["running", "waiting", "preemptions"]) byId(name).textContent = gauges[name].toLocaleString("en");
}

function showFailure(error) {
  byId("engine").classList.add("stale");
  byId("status").textContent = error.status === 401 ? "needs a key" : "not answering";
}
