// Makes elements, and brings the page up to date in place. All that comes from the store is text.

export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
export const clock = (seconds) =>
  `${new Date(Math.min(seconds, 2e11) * 1000).toISOString().slice(0, 19).replace("T", " ")} UTC`;

export function tag(name, attributes, ...children) {
  const element = document.createElement(name);
  const given = typeof attributes === "string" ? { class: attributes } : attributes;
  for (const [key, value] of Object.entries(given)) if (value) element.setAttribute(key, value);
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

// Text of the user's. Its direction, and its own marks of direction, end where it does.
export const text = (value) => tag("bdi", "", String(value).replace(/[\u202a-\u202e\u2066-\u2069]/g, "\ufffd"));

export function table(titles, rows) {
  const row = (cell, values) => tag("tr", "", ...values.map((value) => tag(cell, "", value)));
  return tag("table", "", tag("tbody", "", row("th", titles), ...rows.map((values) => row("td", values))));
}

// The address is #KEY, or #KEY/view?query.
export function place() {
  const [, key, view, query] = location.hash.match(/^#?([^/]*)\/?([^?]*)\??(.*)/s);
  return { key, view: view || "state", query: new URLSearchParams(query) };
}

export const address = (view, query = {}) => `#${place().key}/${view}?${new URLSearchParams(query)}`;
export const link = (view, query, ...children) => tag("a", { href: address(view, query) }, ...children);

// Elements stay the same objects, so scrolling, focus and selection stay. Selected text is left as it is.
export function update(old, fresh) {
  const selection = getSelection(), olds = [...old.childNodes], news = [...fresh.childNodes];
  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  let at = 0;
  for (const node of news) {
    const index = node.dataset?.key ? olds.findIndex((own, n) => n >= at && keyOf(own) === keyOf(node)) : at;
    const same = olds[index] && keyOf(olds[index]) === keyOf(node) ? olds[index] : null;
    if (!same) {
      old.insertBefore(node, olds[at] ?? null);
      continue;
    }
    olds.slice(at, index).forEach((gone) => gone.remove());
    at = index + 1;
    if (node.nodeType !== Node.TEXT_NODE) {
      copyAttributes(same, node);
      if (same.nodeName !== "svg") update(same, node);
    } else if (same.data !== node.data && (selection.isCollapsed || !selection.containsNode(same, true))) {
      same.data = node.data;
    }
  }
  olds.slice(at).forEach((gone) => gone.remove());
}

function copyAttributes(old, fresh) {
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (name === "style") old.style.cssText = value;
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
}
