// Names for records, which no two tabs can pick alike.

/** A page on plain HTTP has no `crypto.randomUUID`, unless it is on this machine. */
export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(10));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
