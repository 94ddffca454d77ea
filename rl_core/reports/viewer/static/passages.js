// Shows a sample's prompt and turns, with each generated token coloured by one of its numbers.

import { count, element, number } from "./parts.js";
import { ask, state } from "./state.js";

// A colour is at its strongest at `full`. The scales are fixed, so that samples can be compared.
const SCALES = {
  advantage: { full: 2, negative: "made less likely", positive: "made more likely" },
  gap: { full: 0.5, negative: "lower in the trainer", positive: "higher in the trainer" },
  logprob: { full: 8, negative: "unlikely" },
};
const images = new Map();

const colour = () => state().colour ?? "advantage";

function tint(node, value) {
  const strength = typeof value === "number" ? Math.min(Math.abs(value) / SCALES[colour()].full, 1) : 1;
  node.className = value > 0 ? "positive" : "negative";
  node.style.setProperty("--strength", Math.sqrt(strength));
  return node;
}

function image(hash) {
  const node = element("img", { alt: `image ${hash}` });
  if (!images.has(hash)) images.set(hash, ask("image", { hash }));
  images.get(hash).then(
    (address) => (node.src = address),
    (error) => node.replaceWith(element("span.error", {}, error.message)),
  );
  return node;
}

function piece(token) {
  if (token.image) return image(token.image);
  if (token.left_out) return element("span.cut", {}, `… ${count(token.left_out, "token")} …`);
  const known = Object.keys(SCALES).filter((name) => token[name] !== null);
  const node = element("span", { title: known.map((name) => `${name} ${number(token[name])}`).join("\n") }, token.text);
  return known.includes(colour()) ? tint(node, token[colour()]) : node;
}

function label(passage, isOnlyTurn) {
  if (!passage.generated && passage.turn === null) return "Input that no turn has read";
  if (!passage.generated && passage.turn === 1) return "Prompt";
  const isNext = passage.follows === (passage.turn - 1 || null);
  const context = isNext ? "" : passage.follows ? `, which follows turn ${passage.follows}` : ", in a new context";
  if (!passage.generated) return `Input to turn ${passage.turn}${context}`;
  return (isOnlyTurn ? "Reply" : `Turn ${passage.turn}`) + (passage.finish_reason === "length" ? ", cut off" : "");
}

export function passages(list) {
  const isOnlyTurn = list.every((passage) => passage.turn < 2);
  return list.map((passage) => {
    const text = element(`pre.${passage.generated ? "reply" : "input"}`, {}, passage.pieces.map(piece));
    const title = label(passage, isOnlyTurn);
    const node = element("section.passage", {}, element(title === "Reply" ? "h3.usual" : "h3", {}, title), text);
    node.style.setProperty("--depth", passage.depth);
    return node;
  });
}

export function legend(samples) {
  const scale = SCALES[colour()];
  if (!scale) return null;
  const tokens = samples.flatMap((sample) => sample.passages).flatMap((passage) => passage.pieces);
  if (tokens.every((token) => token[colour()] === null)) {
    const reason = colour() === "advantage" ? ", because none was trained on" : "";
    return element("p.legend.muted", {}, `No token here has ${colour() === "advantage" ? "an" : "a"} ${colour()}${reason}.`);
  }
  const swatch = (value, meaning) =>
    meaning && element("span", {}, tint(element("span", {}, ` ${number(value)} `), value), " ", meaning);
  return element("p.legend.muted", {}, swatch(-scale.full, scale.negative), swatch(scale.full, scale.positive));
}
