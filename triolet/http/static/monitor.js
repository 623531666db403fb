// Polls the server's statistics, for as long as someone can see them.

import { call } from "./api.js";
import { byId } from "./dom.js";
import { showState, showStatistics } from "./pool.js";
import { apiKey } from "./settings.js";

const BUSY_MS = 200;
const IDLE_MS = 1500;
const PATIENCE_MS = 10_000;

let timer = null;
let polling = false;
let watchUntil = 0;

/** Look now, and often for a while, since something is about to change. */
export function watch() {
  watchUntil = performance.now() + IDLE_MS;
  if (!polling) poll();
}

async function poll() {
  clearTimeout(timer);
  if (document.hidden) return;
  polling = true;
  const pause = await refresh();
  polling = false;
  if (pause) timer = setTimeout(poll, pause);
}

/** Return how long to wait before the next look, or null if only a new key can help. */
async function refresh() {
  const key = apiKey();
  const signal = AbortSignal.timeout(PATIENCE_MS);
  try {
    const statistics = await call("stats", { signal });
    if (byId("pool").dataset.state !== "live") {
      byId("model").textContent = (await call("v1/models", { signal })).data[0].id;
    }
    showStatistics(statistics);
    return statistics.blocks.leased || performance.now() < watchUntil ? BUSY_MS : IDLE_MS;
  } catch (error) {
    if (!error.needsKey) {
      showState("offline", error.message);
      return IDLE_MS;
    }
    showState("locked", key ? "The server refused this API key." : "This server needs an API key.");
    return key === apiKey() ? null : BUSY_MS;
  }
}
