// The server's routes. URLs are relative, so the page works under any prefix.

import { apiKey } from "./settings.js";

export class ServerError extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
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
    throw new ServerError("The server can’t be reached.", "unreachable");
  });
  const answer = await response.json().catch(() => null);
  if (response.ok && (answer || response.status === 204)) return answer;
  throw new ServerError(answer?.error?.message ?? `The server answered ${response.status}.`, answer?.error?.code);
}

/** Stream the reply to a chat `body`, and return the data of its `done` event. Aborting stops it. */
export async function streamReply(body, { signal, onText, onReasoning, onConnection }) {
  const { id } = await call("streams", { method: "POST", body, signal });
  signal.throwIfAborted();
  const source = new EventSource(`streams/${id}`);
  return new Promise((resolve, reject) => {
    const settle = (how, value) => {
      source.close();
      signal.removeEventListener("abort", abort);
      // Closing has freed the blocks. This frees the kept text too, which would otherwise expire.
      call(`streams/${id}`, { method: "DELETE", keepalive: true }).catch(() => {});
      how(value);
    };
    const abort = () => settle(reject, signal.reason);
    signal.addEventListener("abort", abort);
    source.addEventListener("open", () => onConnection(true));
    source.addEventListener("message", ({ data }) => onText(JSON.parse(data).text));
    source.addEventListener("reasoning", ({ data }) => onReasoning(JSON.parse(data).text));
    source.addEventListener("done", ({ data }) => settle(resolve, JSON.parse(data)));
    source.addEventListener("failed", ({ data }) => {
      const { message, code } = JSON.parse(data).error;
      settle(reject, new ServerError(message, code));
    });
    source.addEventListener("error", () => {
      if (source.readyState === EventSource.CONNECTING) onConnection(false);
      else settle(reject, new ServerError("The connection was lost, and this reply can’t be resumed.", "lost"));
    });
  });
}
