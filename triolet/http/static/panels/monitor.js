// Polls the server's statistics, for as long as someone can see them.

import { call } from "../server/api.js";
import { learnModel } from "../server/model.js";
import { explain } from "../server/problems.js";
import { apiKey } from "../storage/settings.js";
import { showNoStatistics, showStatistics } from "./pool.js";

const BUSY_MS = 200;
const IDLE_MS = 1500;
const PATIENCE_MS = 10_000;

let timer = null;
let polling = false;
let watchUntil = 0;
let isModelKnown = false; // After a gap in the polling, the server may have another model.

/** Look now, and often for a while, since something is about to change. */
export function watch() {
  watchUntil = performance.now() + IDLE_MS;
  if (!polling) poll();
}

async function poll() {
  clearTimeout(timer);
  if (document.hidden) {
    isModelKnown = false;
    return;
  }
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
    if (!isModelKnown) await learnModel(signal);
    isModelKnown = true;
    showStatistics(statistics);
    return statistics.blocks.leased || performance.now() < watchUntil ? BUSY_MS : IDLE_MS;
  } catch (error) {
    isModelKnown = false;
    showNoStatistics(error.needsKey ? "locked" : "offline", explain(error));
    if (!error.needsKey) return IDLE_MS;
    return key === apiKey() ? null : BUSY_MS;
  }
}
