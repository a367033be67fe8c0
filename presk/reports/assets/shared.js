// What all parts of the page use. Text from the program only ever becomes text nodes.

export const byId = (id) => document.getElementById(id);
export const data = JSON.parse(byId("data").textContent);
if (data.format !== 4) {
  document.body.textContent = `This page cannot read an explanation of format ${data.format}.`;
  throw new Error("unknown format");
}

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined && value !== false)
      node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

export function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function shape(tag, attributes = {}, ...children) {
  return filled(document.createElementNS(byId("arrows").namespaceURI, tag), attributes, children);
}

export function scaled(amount, unit, prefixes = ["", "k", "M", "G", "T", "P"]) {
  let [value, step] = [amount, 0];
  while (value >= 999.5 && step + 1 < prefixes.length) [value, step] = [value / 1000, step + 1];
  return `${Number(value.toPrecision(3))} ${prefixes[step]}${unit}`.trim();
}

export const bytes = (amount) => scaled(amount, "B");
export const duration = (microseconds) => scaled(microseconds, "s", ["µ", "m", ""]);
export const tiny = (x) =>
  x && Number.isFinite(x) ? x.toExponential(1) : String(x).replace("Infinity", "inf");
export const total = (items, of) => items.reduce((sum, item) => sum + of(item), 0);

export function percent(part, whole) {
  if (whole === Infinity) return part === Infinity ? "inf" : "<1%";
  const share = (100 * part) / whole;
  return share < 0.95 ? "<1%" : `${Math.round(share)}%`;
}

export function typeClass(type) {
  if (["f64", "f32"].includes(type)) return type;
  if (["bf16", "f16"].includes(type)) return "half";
  return !type || ["idx", "mask", "key"].includes(type) ? "other" : "narrow";
}

// The state, and its spelling in the address

const SWITCHES = ["plain", "all", "keys", "backward", "memory"];
export const state = {};

export function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const list = (name) => (given.has(name) ? given.get(name).split(",").filter(Boolean) : null);
  const pairs = (name) => new Map((list(name) ?? []).map((pair) => pair.split(":")));
  const isOn = (name) => given.has(name) && given.get(name) !== "0";
  const lesson = given.has("lesson") ? Number(given.get("lesson")) : null;
  for (const name of SWITCHES) state[name] = isOn(name);
  state.labels = given.get("labels") !== "0";
  state.tab = ["network", "memory", "report"].find((tab) => tab === given.get("tab")) ?? "pipeline";
  state.theme = ["light", "dark"].find((theme) => theme === given.get("theme")) ?? null;
  state.lesson = data.lessons[lesson] ? lesson : null;
  state.step = Math.trunc(Number(given.get("step"))) || 0;
  state.net = list("net");
  state.mdims = pairs("mdims");
  state.mtypes = pairs("mtypes");
  state.selected = given.getAll("select");
  state.bench = given.has("bench");
}

export function writeAddress() {
  const parts = new URLSearchParams();
  if (state.tab !== "pipeline") parts.set("tab", state.tab);
  if (state.lesson !== null) {
    parts.set("lesson", state.lesson);
    parts.set("step", state.step);
  } else for (const id of state.selected) parts.append("select", id);
  if (state.net) parts.set("net", state.net);
  if (!state.labels) parts.set("labels", 0);
  for (const name of SWITCHES) if (state[name]) parts.set(name, 1);
  for (const name of ["mdims", "mtypes"]) {
    const pairs = [...state[name]].map((pair) => pair.join(":"));
    if (pairs.length) parts.set(name, pairs);
  }
  if (state.theme) parts.set("theme", state.theme);
  const text = String(parts).replaceAll("%2C", ",").replaceAll("%3A", ":");
  history.replaceState(null, "", `#${text}`);
}

export function change(changes) {
  Object.assign(state, changes);
  document.dispatchEvent(new CustomEvent("changed", { detail: Object.keys(changes) }));
}

export function choose(ids, adds) {
  const selected = adds ? [...new Set([...state.selected, ...ids])] : ids;
  change({ selected, lesson: null });
}

export function formula(tex, text) {
  if (state.plain || !tex) return html("pre", { class: "formula" }, text);
  const node = html("div", { class: "formula" });
  try {
    globalThis.temml.render(tex, node, { displayMode: true, throwOnError: true, trust: false });
  } catch {
    return html("pre", { class: "formula unset" }, text);
  }
  return node;
}

// Elements and their links. Machine code is a fact of a kernel, and gets a column of its own here.

export const stages = data.stages.map((stage) => ({ ...stage }));
export const elements = new Map();
export const madeFrom = new Map(data.links.map((link) => [link.child, link]));
const madeInto = new Map();

function addMachineCode() {
  const kernels = stages.find((stage) => stage.stage === "kernel")?.elements ?? [];
  const own = kernels
    .filter((kernel) => kernel.facts.disasm)
    .map(({ key, group, label, facts }) => {
      const size = facts.bytes ? `: ${bytes(facts.bytes)}` : "";
      madeFrom.set(`machine:${key}`, { parents: [`kernel:${key}`], how: "compile" });
      return { key, group, label: label + size, facts, ends: null };
    });
  if (own.length) stages.push({ stage: "machine", title: "Machine code", elements: own });
}

addMachineCode();
stages.forEach((stage, column) => {
  for (const element of stage.elements) {
    Object.assign(element, { id: `${stage.stage}:${element.key}`, stage: stage.stage, column });
    elements.set(element.id, element);
    madeInto.set(element.id, []);
  }
});
for (const [child, link] of madeFrom) for (const id of link.parents) madeInto.get(id).push(child);

export function descendants(ids) {
  const found = new Set(ids);
  for (const id of found) {
    for (const child of madeInto.get(id)) {
      // A kernel may be shared. A launch belongs only to the nests that it runs.
      const via = madeFrom.get(child).via;
      if (!via || ids.includes(id) || via.some((nest) => found.has(nest))) found.add(child);
    }
  }
  return found;
}

export function ancestors(ids) {
  const [found, passed] = [new Set(ids), []];
  for (const id of found) {
    const link = madeFrom.get(id);
    if (link?.via) passed.push(...link.parents);
    for (const parent of link?.via ?? link?.parents ?? []) found.add(parent);
  }
  return new Set([...found, ...passed]);
}

// A selection holds elements, and lines as `line:FILE:NUMBER`.

export const lineId = (file, line) => `line:${file}:${line}`;
export const onLine = new Map();
// An error that is not finite comes as a string.
for (const row of data.lines)
  for (const name of ["error", "own_error"])
    if (typeof row[name] === "string") row[name] = Infinity;
export const lineCosts = new Map(data.lines.map((row) => [lineId(row.file, row.line), row]));
for (const { id, facts } of stages[0].elements) {
  const line = lineId(facts.span.file, facts.span.line);
  onLine.set(line, [...(onLine.get(line) ?? []), id]);
}

export function selectedElements() {
  return state.selected.flatMap((id) => onLine.get(id) ?? (elements.has(id) ? [id] : []));
}

export function litElements() {
  const chosen = selectedElements();
  return new Set([...ancestors(chosen), ...descendants(chosen)]);
}
