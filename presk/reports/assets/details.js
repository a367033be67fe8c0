// The facts of what is selected, below the views, and of what the pointer rests on.

import {
  byId,
  bytes,
  choose,
  data,
  descendants,
  duration,
  elements,
  formula,
  html,
  lineCosts,
  madeFrom,
  onLine,
  percent,
  scaled,
  stages,
  state,
  tiny,
  total,
} from "./shared.js";

const FACTS = {
  site: ["site", String],
  call: ["in", String],
  span: ["written at", (span) => `${span.file}:${span.line}:${span.col}`],
  shape: ["shape", String],
  type: ["type", String],
  dtype: ["computes in", String],
  class: ["class", String],
  nests: ["nests", String],
  order: ["loops", String],
  why: ["why", String],
  magnitude: ["largest value", tiny],
  sensitivity: ["sensitivity", tiny],
  condition: ["condition", tiny],
  term: ["adds to the error", tiny],
  bound: ["error here, at most", tiny],
  runs: ["runs", String],
  work: ["work", (work) => scaled(work, "FLOP")],
  bytes: ["bytes", bytes],
  predicted_us: ["estimated time", duration],
  runner_up: ["runner-up", String],
  runner_up_us: ["its estimated time", duration],
  measured_us: ["measured time", duration],
  live_bytes: ["live", bytes],
};
const ROWS_AT_ONCE = 120;

export function factList(rows) {
  const known = rows.filter(([, value]) => value);
  return html(
    "dl",
    {},
    known.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]),
  );
}

function elementFacts({ id, facts, ends }) {
  const known = Object.entries(FACTS).filter(([key]) => (facts[key] ?? "") !== "");
  const rows = known.map(([key, [name, spell]]) => [name, spell(facts[key])]);
  const link = madeFrom.get(id);
  return factList([
    ...rows,
    ["pass", link?.pass],
    ["rule", link?.rule],
    ["ends because", link?.stop],
    ["goes no further", ends],
  ]);
}

function equations({ id, facts, label }) {
  const link = madeFrom.get(id);
  const rule = data.rules[link?.how]?.[link.rule];
  return [
    facts.tex && formula(facts.tex, facts.equation ?? label),
    rule && !state.plain && formula(rule, link.rule),
  ];
}

function lineFacts(id) {
  const row = lineCosts.get(id) ?? {};
  const metric = data.precision?.sampled?.metric === "kl" ? "KL" : "error";
  const told = (name, spell) => {
    if (!row[name]) return "";
    const whole = total(data.lines, (each) => each[`own_${name}`]);
    const own = row[`own_${name}`] === row[name] ? "" : ", with what it calls";
    const share = whole < Infinity ? `: ${percent(row[name], whole)} of all` : "";
    return spell(row[name]) + share + own;
  };
  return factList([
    [data.time.measured_us ? "measured time" : "estimated time", told("time", duration)],
    ["stands also for", row.also?.join(" and ")],
    ["parameters and peak", told("memory", bytes)],
    [`adds to the ${metric}`, told("error", tiny)],
    ["most of all through", row.error_from],
    ["caution", row.error && data.precision?.sampled?.warning],
  ]);
}

// The instructions in their order, each run against the line of the kernel that it compiles.
function listing({ facts }) {
  const lines = facts.text.split("\n");
  const rows = facts.disasm ?? lines.map((_, n) => [n + 1, ""]);
  const body = html("tbody");
  const more = html("button", { type: "button", class: "more", onclick: () => extend() });
  let end = 0;
  const extend = () => {
    for (const [line, text] of rows.slice(end, end + ROWS_AT_ONCE)) {
      const cells = [String(line), facts.disasm ? lines[line - 1].trim() : lines[line - 1], text];
      body.append(
        html(
          "tr",
          {},
          cells.map((cell) => html("td", {}, cell)),
        ),
      );
    }
    end += ROWS_AT_ONCE;
    more.textContent = `${rows.length - end} more`;
    more.hidden = end >= rows.length;
  };
  // A reader starts at the arithmetic, not at the pushes before it.
  const first = rows.findIndex(([line]) => /fma|kernel\.dot/.test(lines[line - 1]));
  do extend();
  while (end <= first && end < 4 * ROWS_AT_ONCE);
  requestAnimationFrame(() => {
    const row = body.children[first];
    if (row?.isConnected) row.closest(".listing").scrollTop = row.offsetTop - 60;
  });
  const titles = ["line", facts.dtype ? "kernel" : "C", facts.disasm && "machine code"];
  const head = html(
    "thead",
    {},
    html(
      "tr",
      {},
      titles.map((title) => html("th", {}, title)),
    ),
  );
  return html("div", { class: "listing" }, html("table", {}, head, body), more);
}

function describe(id, isBrief) {
  if (onLine.has(id)) {
    const own = [...descendants(onLine.get(id))].map((each) => elements.get(each));
    const written = own.filter(
      (x) => x.stage === "elab" && onLine.get(id).includes(madeFrom.get(x.id).parents[0]),
    );
    const header = written.find((element) => element.facts.equation);
    const shown = isBrief ? [] : header ? [header] : written.slice(0, 8);
    return [
      html("div", { class: "facts" }, html("h2", {}, id.slice("line:".length)), lineFacts(id)),
      html("div", { class: "equations" }, shown.flatMap(equations)),
    ];
  }
  const element = elements.get(id);
  const title = html("h2", {}, html("small", {}, stages[element.column].title), element.label);
  const hasText = element.facts.text && !isBrief;
  return [
    html("div", { class: "facts" }, title, elementFacts(element)),
    hasText ? listing(element) : html("div", { class: "equations" }, equations(element)),
  ];
}

export function showDetails(parts) {
  const close = {
    type: "button",
    class: "close",
    "aria-label": "Clear",
    onclick: () => choose([]),
  };
  byId("details").replaceChildren(...parts, html("button", close, "×"));
  byId("details").hidden = !parts.length;
}

export function drawDetails() {
  const id = state.selected.findLast((each) => onLine.has(each) || elements.has(each));
  showDetails(id ? describe(id, false) : []);
}

export function listenForTips() {
  const tip = byId("tip");
  let timer;
  const show = (row) => {
    if (!row.isConnected) return;
    tip.replaceChildren(...describe(row.dataset.id, true));
    tip.hidden = false;
    const [own, size] = [row.getBoundingClientRect(), tip.getBoundingClientRect()];
    const isLow = own.bottom + size.height + 8 > innerHeight;
    tip.style.left = `${Math.max(4, Math.min(own.left + 24, innerWidth - size.width - 4))}px`;
    tip.style.top = `${Math.max(4, isLow ? own.top - size.height - 4 : own.bottom + 4)}px`;
  };
  const hide = () => {
    clearTimeout(timer);
    tip.hidden = true;
  };
  document.addEventListener("changed", hide);
  document.addEventListener("pointerover", (event) => {
    hide();
    const row = event.target.closest("#flow [data-id]");
    if (row && event.pointerType === "mouse") timer = setTimeout(show, 350, row);
  });
}
