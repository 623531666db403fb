// The server's routes. URLs are relative, so the page works under any prefix.

import { apiKey } from "../storage/settings.js";

export class ServerError extends Error {
  constructor({ message, code, param }) {
    super(message);
    Object.assign(this, { code, param });
  }

  get needsKey() {
    return this.code === "invalid_api_key";
  }
}

/** The JSON that a route answers, or a `ServerError`. */
export async function call(path, { body, ...options } = {}) {
  const headers = {};
  if (apiKey()) headers["x-api-key"] = apiKey(); // Authorization is left to a proxy's own login.
  if (body) headers["content-type"] = "application/json";
  const response = await fetch(path, { ...options, headers, body: JSON.stringify(body) }).catch(() => {
    throw new ServerError({ code: "unreachable" });
  });
  const answer = await response.json().catch(() => null);
  if (response.ok && (answer || response.status === 204)) return answer;
  const ofProxy = { 413: "body_too_large", 502: "unreachable" }[response.status];
  throw new ServerError({ message: `The server answered ${response.status}.`, code: ofProxy, ...answer?.error });
}

/** Have the server check a chat `body`, and return the id of its stream. Nothing is computed yet. */
export async function createStream(body, signal) {
  return (await call("streams", { method: "POST", body, signal })).id;
}

/** Free the text that the server keeps of a stream, which would otherwise expire. */
export function deleteStream(id) {
  call(`streams/${id}`, { method: "DELETE", keepalive: true }).catch(() => {});
}

/** Read a stream from its first event, and return a function that disconnects and so stops the model. */
export function readStream(id, { onText, onConnection, onDone, onError }) {
  const source = new EventSource(`streams/${id}`);
  source.addEventListener("open", () => onConnection(true));
  for (const [name, part] of [["message", "reply"], ["reasoning", "thoughts"]]) {
    source.addEventListener(name, ({ data, lastEventId }) => onText(Number(lastEventId), part, JSON.parse(data).text));
  }
  source.addEventListener("done", ({ data }) => onDone(JSON.parse(data)));
  source.addEventListener("failed", ({ data }) => onError(new ServerError(JSON.parse(data).error)));
  source.addEventListener("error", () => {
    if (source.readyState === EventSource.CONNECTING) onConnection(false);
    else onError(new ServerError({ code: "lost" }));
  });
  return () => source.close();
}
