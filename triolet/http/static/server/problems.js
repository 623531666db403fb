// The server's errors in plain words. Its own messages are written for programmers.

import { apiKey } from "../storage/settings.js";

const PLAIN = {
  unreachable: "The server can’t be reached.",
  shutdown: "The server was stopped.",
  unavailable: "The server is starting or stopping.",
  overloaded: "The server is too busy. Try again in a moment.",
  deadline: "The reply took longer than the server allows.",
  lost: "The connection was lost, and the server no longer has this reply.",
  internal_error: "The server failed. Its log says why.",
  origin_not_allowed:
    "The server takes no questions from this address. Open the page by its IP address or as localhost, " +
    `or start the server with --cors-origin ${location.origin}.`,
};

export function explain({ needsKey, code, message }) {
  if (needsKey) return apiKey() ? "The server refused this API key." : "This server needs an API key.";
  return PLAIN[code] ?? message;
}
