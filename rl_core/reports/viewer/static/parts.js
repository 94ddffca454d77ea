// Small parts that all views share. Text enters the page only through `element`, and so is never read as markup.

export function element(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (value) node.setAttribute(key, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) node.append(child);
  }
  return node;
}

// The server writes NaN and infinity as text.
export const number = (value, digits = 3) =>
  typeof value === "number" && !Number.isInteger(value) ? Number(value.toPrecision(digits)) : (value ?? "–");

export const count = (amount, noun) => `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;

export const fact = (name, value) =>
  (value ?? null) !== null && element("span.fact", {}, element("span.muted", {}, name), " ", number(value));

export const badge = (kind, text) => element(`span.badge.${kind}`, {}, text);

// Most samples are trained on, so only the others get a badge.
export function fate(sample) {
  if (!sample.fate || sample.fate === "trained") return null;
  return badge(sample.fate, sample.reasons.length ? `${sample.fate} by ${sample.reasons.join(", ")}` : sample.fate);
}

export const table = (header, rows) =>
  element(
    "table",
    {},
    element("tr", {}, header.map((name) => element("th", {}, name))),
    rows.map((row) => element("tr", {}, row.map((value) => element("td", {}, value)))),
  );

// Marks where the replies have the searched text. It may span several tokens, so no element can hold it.
export function highlight(text) {
  if (!CSS.highlights) return;
  const marks = new Highlight();
  CSS.highlights.set("found", marks);
  if (!text) return;
  const pattern = new RegExp(text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi");
  for (const reply of document.querySelectorAll(".reply")) {
    const walker = document.createTreeWalker(reply, NodeFilter.SHOW_TEXT);
    const places = [];
    while (walker.nextNode()) {
      for (let offset = 0; offset < walker.currentNode.length; offset++) places.push([walker.currentNode, offset]);
    }
    for (const match of reply.textContent.matchAll(pattern)) {
      const [startContainer, startOffset] = places[match.index];
      const [endContainer, lastOffset] = places[match.index + match[0].length - 1];
      marks.add(new StaticRange({ startContainer, startOffset, endContainer, endOffset: lastOffset + 1 }));
    }
  }
}
