// A chat is a tree. Each turn names the one before it as its parent, and the first names "".
//
// Editing a question or regenerating a reply adds a turn beside the old one, as another version. So
// nothing is ever replaced, and two tabs that answer the same turn just make two versions.

const byAge = (a, b) => a.askedAt - b.askedAt || (a.id < b.id ? -1 : 1);

export const versionsOf = (turns, turn) => turns.filter(({ parentId }) => parentId === turn.parentId).sort(byAge);

/** The turns from the first to the one with this `id`. */
export function pathTo(turns, id) {
  const byId = new Map(turns.map((turn) => [turn.id, turn]));
  const path = [];
  for (let turn = byId.get(id); turn; turn = byId.get(turn.parentId)) {
    path.unshift(turn);
    byId.delete(turn.id); // An imported file could have a loop.
  }
  return path;
}

/** The path to the newest turn at or after the one with this `id`, or to the newest of all. */
export function pathThrough(turns, id) {
  const isKnown = turns.some((turn) => turn.id === id);
  const parentIds = new Set(turns.map((turn) => turn.parentId));
  for (const last of turns.filter((turn) => !parentIds.has(turn.id)).sort(byAge).reverse()) {
    const path = pathTo(turns, last.id);
    if (!isKnown || path.some((turn) => turn.id === id)) return path;
  }
  return [];
}
