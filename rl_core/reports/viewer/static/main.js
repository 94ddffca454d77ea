// Keeps the header, the list and the reader in step with the address and with the run, and listens to the keyboard.

import { count, element, fact, fate, highlight } from "./parts.js";
import { ask, go, href, state } from "./state.js";
import { VIEWS } from "./views.js";

const PAGE_SIZE = 50;
const NO_PAGE = { total: 0, start: 0, samples: [] };
const POLL_MILLISECONDS = 2000;
const TYPING_MILLISECONDS = 300;
const $ = (selector) => document.querySelector(selector);
const controls = $("#filters").elements;
const shownKeys = new Map();
let run = null;
let page = NO_PAGE;

// Fills a pane, unless it already shows `key`. An answer that a newer request has overtaken is dropped.
async function fill(pane, key, build) {
  const text = JSON.stringify(key);
  if (shownKeys.get(pane) === text) return;
  shownKeys.set(pane, text);
  pane.ariaBusy = true;
  const isNewest = () => shownKeys.get(pane) === text;
  const parts = await build(isNewest).catch((error) => element("p.error", { role: "alert" }, error.message));
  if (!isNewest()) return;
  pane.replaceChildren(element("div", {}, parts));
  pane.ariaBusy = false;
  highlight(state().reply);
}

function chosen() {
  const { split, at, sample } = state();
  const [first] = page.samples;
  return sample ? { split, step: Number(at), id: sample } : first && { split, step: first.step, id: first.id };
}

const chosenIndex = () => page.samples.findIndex(({ step, id }) => step === chosen().step && id === chosen().id);

const choosing = ({ step, id }) => ({ at: step, sample: id, view: state().view === "findings" ? "" : state().view });

async function buildList(filter, isNewest) {
  const answer = await ask("list", filter).catch((error) => {
    if (isNewest()) page = NO_PAGE;
    throw error;
  });
  if (isNewest()) page = answer;
  return answer.samples.map((sample) =>
    element(
      "a.row",
      {},
      element("span.facts", {}, fact("step", sample.step), fact("reward", sample.reward), fate(sample)),
      element("span.reply", {}, sample.excerpt),
    ),
  );
}

function showPages() {
  const current = page.start / PAGE_SIZE;
  const end = page.start + page.samples.length;
  const range = page.total > page.samples.length ? `${page.start + 1}–${end} of ` : "";
  const link = (text, number) => element("a", { href: href({ page: number || "" }) }, text);
  const links = [current > 0 && link("Previous", current - 1), end < page.total && link("Next", current + 1)];
  $("#pages").replaceChildren(element("span.muted", {}, range, count(page.total, "sample")), ...links.filter(Boolean));
}

function showViews(view) {
  const title = (name) => (name === "findings" && run.findings ? `findings (${run.findings})` : name);
  const tabs = Object.keys(VIEWS).map((name) =>
    element("a", { href: href({ view: name }), "aria-current": name === view }, title(name)),
  );
  $("#views").replaceChildren(element("a.back", { href: href({ at: "", sample: "", view: "" }) }, "← list"), ...tabs);
}

async function show() {
  if (!run) return;
  const { split, step, only, reply, prompt, order, page: number } = state();
  const filter = { split, step, only, reply, prompt, order, page: number };
  await fill($("#list"), [filter, run.revisions[split ?? "train"]], (isNewest) => buildList(filter, isNewest));

  const now = state();
  const view = Object.hasOwn(VIEWS, now.view) ? now.view : "sample";
  const name = view === "findings" ? null : chosen();
  document.body.classList.toggle("reading", Boolean(now.sample || now.view));
  showPages();
  showViews(view);
  const index = chosenIndex();
  document.querySelectorAll("#list .row").forEach((row, place) => {
    row.href = href(choosing(page.samples[place]));
    row.ariaCurrent = place === index;
  });
  const growth = view === "prompt" && run.revisions;
  await fill($("#reader"), [view, name, now.colour, now.run, growth], async () => {
    if (now.run && now.run !== run.run_id) throw new Error(`This is another run. Start: winnow view ${now.run}`);
    return name === undefined ? element("p.muted", {}, "There is no sample to show.") : VIEWS[view](name);
  });
}

async function showAddress() {
  for (const control of controls) {
    if (control !== document.activeElement || control.type !== "search") control.value = state()[control.name] ?? "";
  }
  await show();
  $("#reader").scrollTop = 0;
  $('#list [aria-current="true"]')?.scrollIntoView({ block: "nearest" });
}

function showRun() {
  document.title = `${run.name} · Winnow`;
  $("#name").textContent = run.name;
  const isAddress = /^https?:/.test(run.mlflow);
  const link = element("a", { href: run.mlflow, target: "_blank" }, "Curves in MLflow");
  const command = run.mlflow ? element("span.muted", {}, "For curves: ", element("code", {}, run.mlflow)) : "";
  $("#mlflow").replaceChildren(isAddress ? link : command);
  const option = (value, text) => element("option", { value }, text ?? value);
  controls.only.replaceChildren(
    controls.only.options[0],
    ...[...run.fates, "correct", "wrong"].map((name) => option(name)),
    ...run.gates.map((name) => option(`gate:${name}`, `${name} fired`)),
  );
  controls.only.value = state().only ?? "";
}

// It waits for the page before it asks again, so that requests cannot pile up behind a slow search.
async function follow() {
  try {
    const earlier = run;
    run = await ask("run");
    $("#status").textContent = `${run.run_id}, ${run.status}, step ${run.last_step}`;
    if (["mlflow", "gates"].some((key) => String(earlier?.[key]) !== String(run[key]))) showRun();
    if (JSON.stringify(earlier) !== JSON.stringify(run)) await (earlier ? show : showAddress)();
  } catch (error) {
    $("#status").replaceChildren(element("span.error", {}, error.message));
  }
  setTimeout(follow, POLL_MILLISECONDS);
}

async function move(distance) {
  const index = chosenIndex() + distance;
  if (page.samples[index]) return go(choosing(page.samples[index]));
  const place = page.start + index;
  if (place < 0 || place >= page.total) return;
  history.pushState(null, "", href({ page: Math.floor(place / PAGE_SIZE) || "" }));
  await show();
  go(choosing(page.samples.at(distance > 0 ? 0 : -1)));
}

const KEYS = {
  j: () => move(1),
  k: () => move(-1),
  s: () => go({ view: "sample" }),
  g: () => go({ view: "group" }),
  p: () => go({ view: "prompt" }),
  f: () => go({ view: "findings" }),
  c: () => go({ colour: controls.colour.options[controls.colour.selectedIndex + 1]?.value }),
  "/": () => controls.reply.focus(),
  Escape: () => go({ at: "", sample: "", view: "" }),
};

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, select")) {
    if (event.key === "Escape" || (event.key === "Enter" && event.target.matches("input"))) {
      event.preventDefault();
      event.target.blur();
    }
  } else if (Object.hasOwn(KEYS, event.key)) {
    event.preventDefault();
    KEYS[event.key]();
  }
});

let typing;
addEventListener("input", ({ target }) => {
  if (target.name === "colour") return go({ colour: target.value });
  clearTimeout(typing);
  const values = Object.fromEntries(new FormData($("#filters")));
  const apply = () => go({ ...values, page: "", at: "", sample: "" });
  typing = setTimeout(apply, target.matches("input") ? TYPING_MILLISECONDS : 0);
});
addEventListener("hashchange", showAddress);
follow();
