// Messages between this page's tabs, and claims, which give a draft or a reply to one tab at a time.
//
// Web Locks would do for claims, but a page on plain HTTP has none unless it is on this machine.

import { newId } from "./ids.js";

const OBJECTION_MS = 150;

const channel = openChannel();
const claims = new Map();

export const tellOtherTabs = (topic, detail) => channel?.postMessage({ topic, detail });

export function hearOtherTabs(topic, listener) {
  channel?.addEventListener("message", ({ data }) => data.topic === topic && listener(data.detail));
}

/** Of two claims to one name the older wins, and the other's `onLost` is called. */
export class Claim {
  rank = `${Date.now()} ${newId()}`;
  onLost = () => {};

  constructor(name) {
    this.name = name;
    claims.set(name, this);
    this.announce();
  }

  /** Return a claim, or null if another tab objects. A tab that is busy may still object later. */
  static async ifFree(name) {
    const claim = new Claim(name);
    await new Promise((resolve) => setTimeout(resolve, OBJECTION_MS));
    return claims.get(name) === claim ? claim : null;
  }

  announce() {
    tellOtherTabs("claim", { name: this.name, rank: this.rank });
  }

  release() {
    if (claims.get(this.name) === this) claims.delete(this.name);
  }
}

hearOtherTabs("claim", ({ name, rank }) => {
  const ours = claims.get(name);
  if (!ours) return;
  if (ours.rank < rank) return ours.announce();
  ours.release();
  ours.onLost();
});

function openChannel() {
  try {
    return new BroadcastChannel("triolet");
  } catch {
    return null; // A browser that forbids this forbids storage too, so tabs have nothing in common.
  }
}
