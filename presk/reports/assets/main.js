// Starts the page, and draws the tab that the state names.

import { drawDetails, listenForTips, showDetails } from "./details.js";
import { drawMemory, fromPolynomials } from "./memory.js";
import { compose, drawNetwork, listenToNetwork } from "./network.js";
import { buildSource, drawPipeline, listenToPipeline } from "./pipeline.js";
import { drawReport } from "./report.js";
import {
  byId,
  bytes,
  change,
  choose,
  data,
  duration,
  elements,
  formula,
  html,
  lineId,
  readAddress,
  scaled,
  stages,
  state,
  tiny,
  writeAddress,
} from "./shared.js";

const HINT = "Click a line to follow it down to the machine code, or a box to find its line.";
const METRICS = {
  abs_error: "error",
  rel_error: "relative error",
  rms: "RMS error",
  kl: "KL",
  top1: "top-1 changes",
};
const VIEWS = {
  pipeline: drawPipeline,
  network: drawNetwork,
  memory: drawMemory,
  report: drawReport,
};

function buildHeader() {
  const { precision, memory, time } = data;
  const metric = METRICS[precision?.metric];
  const how = precision?.certificate && precision.sampled ? "certified" : "measured";
  const figures = [
    ["parameters", scaled(memory.params.count, "")],
    ["work", scaled(data.network.work, "FLOP")],
    time.measured_us
      ? ["time, measured", duration(time.measured_us)]
      : ["time, estimated", duration(time.predicted_us)],
    ["memory", bytes(memory.needs)],
    ...((precision?.measured ?? null) === null
      ? []
      : [[`${metric}, ${how}`, tiny(precision.measured)]]),
    ...(precision?.budget ? [["budget", tiny(precision.budget)]] : []),
  ];
  byId("title").textContent = data.document.title;
  byId("subtitle").textContent = data.document.subtitle;
  byId("figures").append(
    ...figures.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))),
  );
  const lessons = data.lessons.map(({ title }, n) => html("option", { value: String(n) }, title));
  byId("lesson").append(html("option", { value: "" }, "Take a lesson…"), ...lessons);
}

function drawLesson() {
  const steps = data.lessons[state.lesson]?.steps;
  if (steps) {
    state.step = Math.max(0, Math.min(state.step, steps.length - 1));
    state.selected = steps[state.step].select;
  }
  byId("lesson").value = state.lesson ?? "";
  byId("caption").textContent = steps
    ? `${state.step + 1}/${steps.length} ${steps[state.step].caption}`
    : HINT;
  byId("back").disabled = !steps || !state.step;
  byId("next").disabled = steps ? state.step === steps.length - 1 : !data.lessons.length;
}

function advance(by) {
  if (state.lesson !== null) change({ step: state.step + by });
  else if (by > 0 && data.lessons.length) change({ lesson: 0, step: 0 });
}

function draw() {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)").matches;
  document.documentElement.dataset.theme = state.theme ?? (prefersDark ? "dark" : "light");
  for (const tab of byId("tabs").children) {
    tab.setAttribute("aria-selected", tab.dataset.tab === state.tab);
    byId(tab.dataset.tab).hidden = tab.dataset.tab !== state.tab;
  }
  for (const input of document.querySelectorAll("[data-switch]"))
    input.checked = state[input.dataset.switch];
  drawLesson();
  if (state.tab === "pipeline") drawDetails();
  else showDetails([]);
  VIEWS[state.tab]();
}

function listen() {
  document.addEventListener("changed", () => {
    draw();
    writeAddress();
  });
  addEventListener("hashchange", start);
  for (const tab of byId("tabs").children) tab.onclick = () => change({ tab: tab.dataset.tab });
  for (const input of document.querySelectorAll("[data-switch]")) {
    input.onchange = () => change({ [input.dataset.switch]: input.checked });
  }
  byId("theme").onclick = () =>
    change({ theme: document.documentElement.dataset.theme === "dark" ? "light" : "dark" });
  byId("lesson").onchange = ({ target }) => {
    change({ lesson: target.value ? Number(target.value) : null, step: 0 });
    target.blur();
  };
  byId("back").onclick = () => advance(-1);
  byId("next").onclick = () => advance(1);
  document.addEventListener("keydown", (event) => {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (event.key === "Escape") choose([]);
    else if (by && state.tab === "pipeline" && !event.target.matches("select") && !event.altKey) {
      event.preventDefault();
      advance(by);
    }
  });
}

// The main file's line that takes the most time itself, or else with what it calls.
function firstSelection() {
  const isPlain = (row) => row.file === data.sources[0].path && row.time && !row.also.length;
  const own = data.lines.filter(isPlain);
  const [row] = own.toSorted((a, b) => b.own_time - a.own_time || a.time - b.time);
  return row ? [lineId(row.file, row.line)] : [];
}

// `#bench`: the page checks its numbers against the compiler's, and times what a reader can do.

function differences() {
  const found = [];
  for (const [name, view] of Object.entries(data.network.views)) {
    const own = compose(new Set(view.open), { keys: false, backward: name === "all" });
    const ours = [...own.rects.values(), ...own.routes.map((route) => route.points)].flat(2);
    const theirs = [...Object.values(view.rects), ...Object.values(view.routes)].flat(2);
    if (ours.length !== theirs.length || ours.some((x, n) => Math.abs(x - theirs[n]) > 0.1))
      found.push(`view ${name}`);
  }
  const facts = [...elements.values()].map((element) => element.facts);
  const rules = [...Object.values(data.rules.adjoint), ...Object.values(data.rules.rewrite)];
  const typeset = [...facts, ...data.network.nodes, ...(data.memory.symbolic?.peaks ?? [])];
  for (const tex of new Set([...typeset.map((each) => each.tex), ...rules])) {
    if (formula(tex, "").matches(".unset")) found.push(`formula ${tex}`);
  }
  const { symbolic } = data.memory;
  const counted = symbolic && fromPolynomials((name) => symbolic.values[name]);
  if (counted && counted.peak !== symbolic.peak) found.push("peak");
  if (counted && Math.max(...counted.peaks) !== symbolic.peak) found.push("formula");
  return found;
}

async function bench() {
  const frame = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  const times = {};
  const timed = async (name, action) => {
    await frame();
    const started = performance.now();
    action();
    await frame();
    times[name] = Math.max(times[name] ?? 0, performance.now() - started);
  };
  const costliest = data.lines.toSorted((a, b) => b.time - a.time).slice(0, 8);
  for (const row of costliest)
    await timed("click a line", () => choose([lineId(row.file, row.line)]));
  for (const stage of stages)
    await timed("click an element", () => choose([stage.elements.at(-1).id]));
  await timed("clear", () => choose([]));
  for (const _ of "ab") await timed("fold", () => document.querySelector(".fold").click());
  for (const step of data.lessons[0]?.steps.keys() ?? [])
    await timed("step", () => change({ lesson: 0, step }));
  for (const tab of ["report", "network"]) await timed("change the tab", () => change({ tab }));
  await timed("open all boxes", () => change({ net: ["all"], backward: true }));
  await timed("change the tab", () => change({ tab: "memory" }));
  for (const name of Object.keys(data.memory.symbolic?.values ?? {})) {
    await timed("move a slider", () => change({ mdims: new Map([[name, 3]]) }));
  }
  byId("bench").textContent = JSON.stringify(
    { milliseconds: times, differences: differences() },
    null,
    1,
  );
  byId("bench").hidden = false;
}

function start() {
  readAddress();
  if (state.tab === "pipeline" && !state.selected.length) state.selected = firstSelection();
  draw();
  if (state.bench) bench();
}

buildHeader();
buildSource();
listen();
listenToPipeline();
listenToNetwork();
listenForTips();
start();
