// Draws the server's statistics.

import { byId, element, setText } from "../dom.js";

const NUM_CELLS = 160;
const HISTORY_MS = 30_000;

const cells = Array.from({ length: NUM_CELLS }, () => element("i", { className: "free" }));
byId("cells").append(...cells);
let history = [];

const count = (number) => number.toLocaleString("en");
const size = (bytes) => (bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);
const say = (id, text) => setText(byId(id), text);

export function showStatistics({ blocks, memory, requests }) {
  showState("live", "");
  for (const name of ["leased", "cached", "free"]) say(name, count(blocks[name]));
  for (const name of ["running", "waiting", "completed", "cancelled"]) say(name, count(requests[name]));
  say("pool-total", `${count(blocks.total)} blocks`);
  drawCells(blocks);
  drawHistory(blocks.leased);
  drawMemory(memory);
}

/** Say why there are no figures, and take away the last ones, which may no longer be true. */
export function showNoStatistics(state, notice) {
  showState(state, notice);
  for (const figure of byId("pool").querySelectorAll("dd")) setText(figure, "–");
  for (const caption of byId("pool").querySelectorAll("small, .caption")) setText(caption, "");
  for (const cell of cells) cell.className = "free";
  history = [];
  byId("history").removeAttribute("d");
  drawMeter(0, "Unknown");
}

function showState(state, notice) {
  byId("pool").dataset.state = state;
  say("pool-notice", notice);
}

/** A reply leases a few blocks of thousands, so the grid magnifies the leased end of the pool. */
function drawCells({ total, leased, cached }) {
  const scale = 2 ** Math.ceil(Math.log2(Math.max(1, leased / NUM_CELLS)));
  cells.forEach((cell, index) => {
    const block = index * scale;
    cell.className = block < leased ? "leased" : block < leased + cached ? "cached" : block < total ? "free" : "";
  });
  const numShown = Math.min(total, NUM_CELLS * scale);
  const unit = scale === 1 ? "one block" : `${scale} blocks`;
  say("cells-scale", `A square is ${unit}: ${count(numShown)} shown, leased first.`);
}

function drawHistory(leased) {
  const now = performance.now();
  history = [...history.filter(({ time }) => now - time < HISTORY_MS), { time: now, leased }];
  const peak = Math.max(...history.map((sample) => sample.leased));
  const x = (time) => 300 * (1 - (now - time) / HISTORY_MS);
  const y = (blocks) => 59 - (57 * blocks) / Math.max(peak, 8);
  const steps = history.map((sample) => `H${x(sample.time)}V${y(sample.leased)}`);
  byId("history").setAttribute("d", `M-2 59${steps.join("")}H302V59`);
  say("history-peak", `peak ${count(peak)}`);
}

function drawMemory({ rss_bytes, budget_bytes, cached_bytes }) {
  const percent = Math.min(100, (100 * rss_bytes) / budget_bytes);
  const text = `${size(rss_bytes)} of ${size(budget_bytes)}`;
  drawMeter(percent, text);
  say("memory-text", text);
  say("memory-cached", `Cached prefixes take ${size(cached_bytes)} of it.`);
}

function drawMeter(percent, text) {
  Object.assign(byId("memory"), { ariaValueNow: Math.round(percent), ariaValueText: text });
  byId("memory").firstElementChild.style.width = `${percent}%`;
}
