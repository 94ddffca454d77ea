// The four views of the reader. Each takes the chosen sample's name, and returns its elements.

import { badge, count, element, fact, fate, number, table } from "./parts.js";
import { legend, passages } from "./passages.js";
import { ask, href } from "./state.js";

const linkTo = (step, id, changes) => href({ at: step, sample: id, view: "", ...changes });

const badges = (sample) => [
  fate(sample),
  sample.preferred !== null && badge("plain", sample.preferred ? "chosen" : "rejected"),
  sample.correct && badge("correct", "correct"),
];

function figures(sample) {
  const parts = Object.entries(sample.reward_parts).map(([name, value]) => fact(name, value));
  const ofReward = parts.length > 0 && element("span.parts", {}, parts);
  return [fact("reward", sample.reward), ofReward, fact("advantage", sample.advantage)];
}

function heading(title, sample) {
  return element("h2", {}, title, element("span.muted", {}, ` step ${sample.step}, prompt ${sample.prompt_id}`));
}

const block = (title, content) => element("section.passage", {}, element("h3", {}, title), content);

const reference = (sample) => sample.reference !== null && block("Reference", element("pre.input", {}, sample.reference));

function gateRow(gate) {
  const fired = gate.enabled ? badge("masked", "masked it") : badge("plain", "would mask");
  const quiet = element("span.muted", {}, gate.enabled ? "passed" : "off");
  return [gate.name, number(gate.value, 5), number(gate.threshold, 5), gate.fired ? fired : quiet];
}

async function sample(name) {
  const read = await ask("sample", name);
  const notes = Object.entries(read.notes).map(([key, note]) =>
    block(key, element("pre.input", {}, typeof note === "string" ? note : JSON.stringify(note))),
  );
  const gates = table(["Gate", "Value", "Limit", "Verdict"], read.gates.map(gateRow));
  return [
    heading(`Sample ${read.id}`, read),
    element("p.facts", {}, badges(read), figures(read), fact("tokens", read.length)),
    passages(read.passages),
    legend([read]),
    reference(read),
    notes,
    read.gates.length > 0 && gates,
  ];
}

async function group(name) {
  const { size, members } = await ask("group", name);
  const [first] = members;
  const openings = new Set(members.map((member) => JSON.stringify(member.passages[0])));
  const shared = openings.size === 1 && !first.passages[0]?.generated ? 1 : 0;
  const cards = members.map((member) =>
    element(
      "article.card",
      { "aria-current": member.id === name.id },
      element("p.facts", {}, element("a", { href: linkTo(member.step, member.id) }, member.id), badges(member)),
      element("p.facts", {}, figures(member)),
      passages(member.passages.slice(shared)),
    ),
  );
  return [
    heading(members.length < size ? `The first ${members.length} of a group of ${size}` : `A group of ${size}`, first),
    element("div.opening", {}, passages(first.passages.slice(0, shared)), reference(first)),
    legend(members),
    element("div.cards", {}, cards),
  ];
}

async function prompt(name) {
  const read = await ask("sample", name);
  const history = await ask("prompt", { split: name.split, id: read.prompt_id });
  const reply = (step, common) =>
    element(
      "a.common",
      { href: linkTo(step, common.id) },
      element("span.facts", {}, `${common.count} ×`, fact("reward", common.reward)),
      element("pre.reply", {}, common.text),
    );
  const steps = history.map((entry) =>
    element(
      "section.step",
      { "aria-current": entry.step === read.step },
      element(
        "p.facts",
        {},
        element("a", { href: linkTo(entry.step, entry.replies[0].id, { view: "group" }) }, `Step ${entry.step}`),
        fact("mean reward", entry.reward),
        entry.reward !== null && fact("correct", `${entry.correct} of ${entry.samples}`),
        entry.masked > 0 && badge("masked", `${entry.masked} masked`),
      ),
      element("div.cards", {}, entry.replies.map((common) => reply(entry.step, common))),
    ),
  );
  return [
    element("h2", {}, `Prompt ${read.prompt_id}`, element("span.muted", {}, " its most frequent replies, by step")),
    element("div.opening", {}, passages(read.passages.slice(0, 1)), reference(read)),
    steps,
  ];
}

function finding(found) {
  const example = (shown) =>
    element(
      "a.common",
      { href: linkTo(shown.step, shown.id, { split: "" }) },
      element("span.facts", {}, shown.label, fact("step", shown.step), fact("reward", shown.reward)),
      element("pre.reply", {}, shown.completion),
      fact("reference", shown.reference),
    );
  return element(
    "article.finding",
    {},
    element("h2", {}, badge("masked", found.kind), " ", found.title),
    element("p", {}, found.text),
    element("div.cards", {}, found.examples.map(example)),
    element("p", {}, found.advice),
    element("pre.input", {}, found.command),
  );
}

async function findings() {
  const audit = await ask("findings");
  const summary = `${count(audit.findings.length, "finding")} in ${count(audit.samples, "sample")}`;
  return [
    element("p.muted", {}, `${summary}, up to step ${audit.last_step}.`),
    audit.findings.map(finding),
    audit.notes.map((note) => element("p.muted", {}, note)),
  ];
}

export const VIEWS = { sample, group, prompt, findings };
