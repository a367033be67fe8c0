// The source beside a column for each stage. Arrows join what is selected.

import {
  byId,
  bytes,
  choose,
  data,
  elements,
  html,
  lineCosts,
  lineId,
  litElements,
  madeFrom,
  onLine,
  percent,
  shape,
  stages,
  state,
  total,
  typeClass,
} from "./shared.js";

const PURPOSES = {
  elab: "with its types",
  core: "calls inlined",
  ad: "for the gradient",
  precision: "how it is rounded",
  opt: "by Core’s passes",
  fusion: "run together",
  layout: "tiles and vectors",
  kernel: "loops and loads",
  launch: "by the host",
  c: "as exported",
  machine: "for this CPU",
};
const SHOWN_AT_ONCE = 40;
const MOST_ARROWS = 400;
const TOKENS =
  /(--.*)|("[^"]*")|\b(fn|let|module|param|use|const|dim|import|as|type|stack|params|uses|static|assert)\b/g;

const folded = new Set();
const allowed = new Map();
const drawn = new Map();
const sourceRows = new Map();
let lit = new Set();

function highlighted(text) {
  const parts = [];
  let end = 0;
  for (const found of text.matchAll(TOKENS)) {
    const kind = found[1] ? "comment" : found[2] ? "string" : "keyword";
    parts.push(text.slice(end, found.index), html("span", { class: kind }, found[0]));
    end = found.index + found[0].length;
  }
  return [...parts, text.slice(end)];
}

function gauges() {
  const spell = { error: percent, time: percent, memory: bytes };
  return Object.entries(spell)
    .map(([name, text]) => ({ name, text, whole: total(data.lines, (row) => row[`own_${name}`]) }))
    .filter((gauge) => gauge.whole);
}

function gaugeCell(gauge, amount) {
  const cell = html(
    "span",
    { class: `gauge ${gauge.name}` },
    amount && gauge.text(amount, gauge.whole),
  );
  cell.style.setProperty("--share", `${Math.min(100, (100 * (amount ?? 0)) / gauge.whole) || 0}%`);
  return cell;
}

export function buildSource() {
  const own = gauges();
  const files = data.sources.map(({ id, path, text }) => {
    const rows = text.split("\n").flatMap((line, n) => {
      const key = lineId(path, n + 1);
      const isUsed = onLine.has(key);
      if (id && !isUsed) return [];
      const row = html(
        "div",
        { class: "line", "data-id": isUsed && key, tabindex: isUsed && "0" },
        own.map((gauge) => gaugeCell(gauge, lineCosts.get(key)?.[gauge.name])),
        html("span", { class: "number" }, String(n + 1)),
        html("code", {}, highlighted(line.replace(/\r$/, ""))),
      );
      if (isUsed) sourceRows.set(key, row);
      return [row];
    });
    const title = id ? `${path}: the lines that are used` : path;
    return rows.length ? html("div", { class: "file" }, html("h3", {}, title), rows) : null;
  });
  const time = data.time.measured_us ? "time" : "≈ time";
  const titles = own.map(({ name }) =>
    html("span", { class: "gauge" }, name === "time" ? time : name),
  );
  const head = html("h2", {}, titles, html("span", { class: "name" }, "Source"));
  byId("source").append(head, html("div", { class: "list" }, files));
}

function inkOf(element) {
  const type = element.facts.type ?? element.facts.dtype?.split(",")[0];
  if (type) return typeClass(type);
  const link = madeFrom.get(element.id);
  const isTyped =
    element.column > stages.findIndex(({ stage }) => stage === "ad" || stage === "core");
  if (!link || element.stage === "ad" || !isTyped) return link?.how ?? "other";
  const parent = elements.get(link.parents[0]);
  return parent.column < element.column && parent.stage !== "core" ? inkOf(parent) : "other";
}

function elementRow(element) {
  const { id, facts, label, ends } = element;
  const marks = [lit.has(id) && "lit", state.selected.includes(id) && "chosen", ends && "ends"];
  const call = facts.call?.split("/").slice(-2).join("/");
  const row = html(
    "div",
    {
      class: ["element", inkOf(element), ...marks].filter(Boolean).join(" "),
      "data-id": id,
      tabindex: "0",
    },
    facts.equation ? element.key : label,
    call && html("small", {}, call),
  );
  drawn.set(id, row);
  return row;
}

function card(stage, group, members) {
  const key = `${stage} ${group}`;
  const most = allowed.get(key) ?? Math.max(5, SHOWN_AT_ONCE - members.cards * 4);
  const isFolded = folded.has(group);
  const fold = () => {
    if (!folded.delete(group)) folded.add(group);
    drawStages();
    drawArrows();
  };
  const more = () => {
    allowed.set(key, most + SHOWN_AT_ONCE);
    drawStages();
    drawArrows();
  };
  const title = html(
    "button",
    { type: "button", class: "fold", "aria-expanded": String(!isFolded), onclick: fold },
    html("span", { title: group }, group.replace(".apply", "")),
    html("small", {}, String(members.own.length)),
  );
  const shown = isFolded
    ? []
    : members.own.filter((x, n) => n < most || state.selected.includes(x.id));
  const rest = isFolded ? 0 : members.own.length - shown.length;
  return html(
    "div",
    { class: "card", "data-group": group },
    title,
    shown.map(elementRow),
    rest && html("button", { type: "button", class: "more", onclick: more }, `${rest} more`),
  );
}

function drawStages() {
  const scrolled = new Map(
    [...byId("columns").children].map((column) => [
      column.dataset.stage,
      column.lastChild.scrollTop,
    ]),
  );
  drawn.clear();
  const columns = stages.slice(1).flatMap(({ stage, title, elements: all }) => {
    const shown = state.all || !lit.size ? all : all.filter((element) => lit.has(element.id));
    if (!shown.length) return [];
    const groups = Map.groupBy(shown, (element) => element.group);
    const cards = [...groups].map(([group, own]) =>
      card(stage, group, { own, cards: groups.size }),
    );
    const head = html("h2", {}, title, html("small", {}, PURPOSES[stage]));
    return [
      html(
        "div",
        { class: "column", "data-stage": stage },
        head,
        html("div", { class: "list" }, cards),
      ),
    ];
  });
  byId("columns").replaceChildren(...columns);
  for (const column of columns)
    column.lastChild.scrollTop = scrolled.get(column.dataset.stage) ?? 0;
}

function reveal(row) {
  const list = row?.closest(".list");
  if (!list) return;
  const [own, frame] = [row.getBoundingClientRect(), list.getBoundingClientRect()];
  if (own.top < frame.top || own.bottom > frame.bottom) {
    list.scrollTop += own.top - frame.top - frame.height / 3;
  }
}

function rowOf(id) {
  const { stage, facts } = elements.get(id);
  return stage === "source"
    ? sourceRows.get(lineId(facts.span.file, facts.span.line))
    : drawn.get(id);
}

export function drawPipeline() {
  lit = litElements();
  const litRows = new Set([...lit].map(rowOf));
  for (const [id, row] of sourceRows) {
    row.classList.toggle("lit", litRows.has(row));
    row.classList.toggle("chosen", state.selected.includes(id));
  }
  byId("flow").classList.toggle("selecting", lit.size > 0);
  drawStages();
  const first = state.selected.at(-1);
  const chosen = sourceRows.get(first) ?? (elements.has(first) ? rowOf(first) : null);
  for (const list of byId("flow").querySelectorAll(".list")) {
    reveal(list.contains(chosen) ? chosen : list.querySelector(".lit"));
  }
  if (state.lesson !== null)
    chosen?.closest(".column").scrollIntoView({ block: "nearest", inline: "nearest" });
  drawArrows();
}

export function drawArrows() {
  const layer = byId("arrows");
  if (getComputedStyle(layer).display === "none") return;
  const [origin, edge] = [
    layer.getBoundingClientRect(),
    byId("stages").getBoundingClientRect().left,
  ];
  const places = new Map();
  const columns = [byId("source"), ...byId("columns").children];
  const place = (row) => {
    if (!places.has(row)) {
      const [own, frame] = [row, row.closest(".list")].map((node) => node.getBoundingClientRect());
      const y = own.top + Math.min(own.height, 22) / 2;
      const right = Math.min(own.right, frame.right);
      const isSeen =
        y > frame.top && y < frame.bottom && (own.left >= edge || row.matches(".line"));
      const order = columns.indexOf(row.closest(".column"));
      places.set(row, isSeen && { left: own.left, right, y: y - origin.top, order });
    }
    return places.get(row);
  };
  const paths = new Map();
  for (const id of drawn.keys()) {
    const link = lit.has(id) && paths.size < MOST_ARROWS && madeFrom.get(id);
    const to = link && place(drawn.get(id));
    if (!to) continue;
    // An arrow comes from the nearest stage that has a parent, and from what the element stands for.
    const parents = link.parents.filter((parent) => lit.has(parent) && rowOf(parent));
    for (const parent of ["inline", "check"].includes(link.how) ? parents.slice(0, 1) : parents) {
      const from = place(rowOf(parent));
      if (!from || from.order === to.order) continue;
      const [start, end] = [from.right - origin.left, to.left - origin.left];
      const bend = Math.min((end - start) / 2, 40);
      const d = `M${start},${from.y} C${start + bend},${from.y} ${end - bend},${to.y} ${end},${to.y}`;
      paths.set(d, `${inkOf(elements.get(id))}${to.order > from.order + 1 ? " passes" : ""}`);
    }
  }
  layer.replaceChildren(...[...paths].map(([d, name]) => shape("path", { d, class: name })));
}

export function listenToPipeline() {
  const flow = byId("flow");
  const pick = (event) => {
    const row = event.target.closest("[data-id]");
    if (row) choose([row.dataset.id], event.shiftKey);
  };
  flow.addEventListener("click", pick);
  flow.addEventListener("keydown", (event) => event.key === "Enter" && pick(event));
  let isWaiting = false;
  const later = () => {
    if (isWaiting) return;
    isWaiting = true;
    requestAnimationFrame(() => {
      isWaiting = false;
      drawArrows();
    });
  };
  flow.addEventListener("scroll", later, true);
  new ResizeObserver(later).observe(flow);
}
