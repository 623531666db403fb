// Everything on the page is built from nodes. No string is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

/** Set a node's text only if it differs, so that a selection stays and nothing is announced twice. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Make `nodes` the children of `parent`. Those that are in place already keep the focus. */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  nodes.forEach((node, index) => {
    if (parent.children[index] !== node) parent.insertBefore(node, parent.children[index] ?? null);
  });
}

/** Whether a key belongs to an input method. Safari ends a composition before it reports the key that did so. */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

/** Make `button` copy what `getText` returns, and say whether it did. */
export function copyOnClick(button, getText) {
  button.addEventListener("click", async () => {
    button.textContent = (await copy(getText())) ? "Copied" : "Can’t copy";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page on plain HTTP has no `navigator.clipboard`, unless it is on this machine.
    const focused = document.activeElement;
    const field = document.body.appendChild(element("textarea", { className: "unseen", value: text }));
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    focused.focus();
    return copied;
  }
}
