// The network diagram. `compose` adds up the compiler's layers as diagram.py does.

import { drawDetails, factList, showDetails } from "./details.js";
import { countedMemory, isAsCompiled } from "./memory.js";
import {
  byId,
  bytes,
  change,
  choose,
  data,
  formula,
  html,
  litElements,
  percent,
  scaled,
  shape,
  state,
  total,
  typeClass,
} from "./shared.js";

const { line, pad, margin, across, down, slot } = data.network.metrics;
const nodes = new Map(data.network.nodes.map((node) => [node.id, node]));
const frames = new Map(data.network.frames.map((frame) => [frame.box, frame]));
const edgesIn = Map.groupBy(data.network.edges, (edge) => edge.parent);
const root = data.network.nodes[0];
let zoom = null;
let picked = null;

function arrange(box, sizes) {
  const { layers } = frames.get(box.id);
  const depth = new Map(layers.flatMap((layer, n) => layer.map((id) => [id, n])));
  const edges = (edgesIn.get(box.id) ?? []).filter((x) => sizes.has(x.from) && sizes.has(x.to));
  const reach = new Map();
  for (const { from, to } of edges)
    reach.set(`~${from}`, Math.max(reach.get(`~${from}`) ?? 0, depth.get(to)));
  const rows = layers
    .map((layer, n) => [n, layer.filter((id) => sizes.has(id) || reach.get(id) > n)])
    .filter(([, row]) => row.some((id) => sizes.has(id)));
  const sizeOf = (id) => sizes.get(id) ?? [slot, 0];
  const widthOf = (row) => total(row, (id) => sizeOf(id)[0] + across) - across;
  const width = Math.max(box.head[0], ...rows.map(([, row]) => widthOf(row) + 2 * margin));
  const [rects, centres, bands] = [new Map(), new Map(), new Map()];
  let y = box.head[1] + pad;
  for (const [n, row] of rows) {
    let x = (width - widthOf(row)) / 2;
    centres.set(n, new Map());
    for (const id of row) {
      centres.get(n).set(id, x + sizeOf(id)[0] / 2);
      if (sizes.has(id)) rects.set(id, [x, y, ...sizeOf(id)]);
      x += sizeOf(id)[0] + across;
    }
    bands.set(n, [y, y + Math.max(...row.map((id) => sizeOf(id)[1]))]);
    y = bands.get(n)[1] + down;
  }
  const started = new Set();
  const routes = edges.map((edge) => {
    const [first, last] = [depth.get(edge.from), depth.get(edge.to)];
    const [x, rect] = [centres.get(first).get(edge.from), rects.get(edge.from)];
    const passed = rows.filter(([n]) => first < n && n < last);
    const points = [
      [x, rect[1] + rect[3]],
      [x, bands.get(first)[1]],
      ...passed.flatMap(([n]) =>
        bands.get(n).map((at) => [centres.get(n).get(`~${edge.from}`), at]),
      ),
      [centres.get(last).get(edge.to), bands.get(last)[0]],
    ];
    const room =
      Math.min(width, ...[...centres.get(first).values()].filter((other) => other > x)) - x;
    const isMade = !["param", "input", "host"].includes(nodes.get(edge.from).kind);
    const isLabelled = isMade && !started.has(edge.from) && room > edge.room + pad;
    started.add(edge.from);
    return { edge, points, isLabelled };
  });
  return { size: [width, y - (rows.length ? down - margin : 0)], rects, routes };
}

export function compose(open, { keys, backward }) {
  const isShown = (node) => (keys || !node.key) && (backward || node.phase === "forward");
  const arranged = new Map();
  const sizeOf = (node) => {
    if (!open.has(node.id) || !frames.has(node.id)) return node.size;
    const children = node.children.map((id) => nodes.get(id)).filter(isShown);
    arranged.set(
      node.id,
      arrange(node, new Map(children.map((child) => [child.id, sizeOf(child)]))),
    );
    return arranged.get(node.id).size;
  };
  const view = { size: sizeOf(root), rects: new Map(), routes: [] };
  const put = (id, [x, y, width, height]) => {
    view.rects.set(id, [x, y, width, height]);
    for (const route of arranged.get(id)?.routes ?? []) {
      view.routes.push({ ...route, points: route.points.map(([dx, dy]) => [x + dx, y + dy]) });
    }
    for (const [child, [dx, dy, ...size]] of arranged.get(id)?.rects ?? [])
      put(child, [x + dx, y + dy, ...size]);
  };
  put(root.id, [0, 0, ...view.size]);
  return view;
}

function openBoxes() {
  return new Set(state.net?.[0] === "all" ? frames.keys() : (state.net ?? data.network.default));
}

function toggle(id) {
  const open = openBoxes();
  if (!open.delete(id)) open.add(id);
  change({ net: [...open] });
}

function membersOf(node) {
  return [...node.members, ...node.children.flatMap((id) => membersOf(nodes.get(id)))];
}

function pickNode(node, adds) {
  const ids = node.members.length
    ? node.members
    : node.phase === "forward"
      ? [node.element]
      : membersOf(node);
  picked = { node, ids };
  choose(ids, adds);
}

function shareOf() {
  if (isAsCompiled()) return (node) => node.share / (root.share || 1);
  const { shares, peak } = countedMemory();
  return (node) => (frames.has(node.id) ? (shares.get(node.path) ?? 0) / (peak || 1) : 0);
}

function nodeShape(node, [x, y, width, height], isOpen, look) {
  const lines = [
    ["title", node.title],
    ["text", !isOpen && node.text],
    ["numbers", node.numbers],
  ].filter(([, text]) => text);
  const isBox = frames.has(node.id);
  const marks = [node.kind, node.phase, isOpen && "open", look.isLit(node) && "lit"];
  const frame = shape("rect", {
    width,
    height,
    rx: node.kind === "input" || node.kind === "output" ? 12 : 6,
  });
  if (look.share && !isOpen) {
    frame.style.fill = `color-mix(in srgb, var(--hot) ${Math.round(70 * look.share(node))}%, var(--paper))`;
  }
  const fold = shape(
    "g",
    {
      class: "toggle",
      "data-toggle": node.id,
      role: "button",
      tabindex: "0",
      "aria-label": `Open or close ${node.title}`,
    },
    shape("rect", { x: width - 22, y: 3, width: 19, height: 17, rx: 4 }),
    shape("text", { x: width - 16, y: 16 }, isOpen ? "−" : "+"),
  );
  return shape(
    "g",
    {
      class: ["node", ...marks].filter(Boolean).join(" "),
      "data-node": node.id,
      transform: `translate(${x},${y})`,
    },
    frame,
    lines.map(([role, text], n) =>
      shape("text", { class: role, x: pad, y: (n + 1) * line + 1 }, text),
    ),
    isBox && node !== root && fold,
  );
}

function routeShape({ edge, points, isLabelled }) {
  const curves = points.slice(1).map(([x, y], n) => {
    const middle = (points[n][1] + y) / 2;
    return `C${points[n][0]},${middle} ${x},${middle} ${x},${y}`;
  });
  const thickness = Math.min(Math.max(Math.log10(edge.bytes + 1) / 2 - 0.6, 1), 3.5);
  return shape(
    "g",
    { class: `edge ${typeClass(edge.dtype)}` },
    shape("title", {}, `${edge.ty} ${edge.dtype}, ${bytes(edge.bytes)}`),
    shape("path", { d: `M${points[0]} ${curves.join(" ")}`, "stroke-width": thickness }),
    shape("path", { class: "tip", d: `M${points.at(-1)} l-4,-7 h8 z` }),
    isLabelled &&
      state.labels &&
      shape("text", { x: points[0][0] + 6, y: points[1][1] + 12 }, edge.at),
  );
}

function nodeDetails(node, share) {
  const facts = factList([
    ["in", node.path],
    ["parameters", node.params > 0 && node.params.toLocaleString("en")],
    [
      "work, W",
      node.work && `${scaled(node.work, "FLOP")}: ${percent(node.work, root.work)} of all`,
    ],
    ["traffic, Q", node.bytes && `${bytes(node.bytes)}: ${percent(node.bytes, root.bytes)} of all`],
    ["at the peak", share && `${percent(share, 1)} of the live bytes`],
    ["runs", node.runs > 1 && String(node.runs)],
  ]);
  const follow = html(
    "button",
    { type: "button", onclick: () => change({ tab: "pipeline" }) },
    "Show in the pipeline",
  );
  return [
    html("div", { class: "facts" }, html("h2", {}, node.title), facts, follow),
    html("div", { class: "equations" }, formula(node.tex, node.text)),
  ];
}

export function drawNetwork() {
  const [open, lit, share] = [openBoxes(), litElements(), shareOf()];
  const view = compose(open, state);
  const holdsLit = (node) =>
    node.members.some((id) => lit.has(id)) ||
    (node.kind === "param" && lit.has(node.element)) ||
    node.children.some((id) => holdsLit(nodes.get(id)));
  const look = {
    share: state.memory && share,
    isLit: (node) => !open.has(node.id) && holdsLit(node),
  };
  const [width, height] = view.size.map((length) => length + 4);
  const scale = zoom ?? Math.max(0.45, Math.min(1, (byId("canvas").clientWidth - 24) / width));
  const picture = shape(
    "svg",
    {
      viewBox: `-2 -2 ${width} ${height}`,
      width: width * scale,
      height: height * scale,
      "data-scale": scale,
    },
    [...view.rects].map(([id, rect]) => nodeShape(nodes.get(id), rect, open.has(id), look)),
    view.routes.map(routeShape),
  );
  byId("canvas").replaceChildren(picture);
  if (picked?.ids.at(-1) === state.selected.at(-1) && picked)
    showDetails(nodeDetails(picked.node, share(picked.node)));
  else drawDetails();
}

export function listenToNetwork() {
  const canvas = byId("canvas");
  const nodeAt = (event) => nodes.get(event.target.closest("[data-node]")?.dataset.node);
  const click = (event) => {
    const node = nodeAt(event);
    if (event.target.closest("[data-toggle]")) toggle(node.id);
    else if (node && node !== root) pickNode(node, event.shiftKey);
    else choose([]);
  };
  canvas.addEventListener("click", click);
  canvas.addEventListener("keydown", (event) => event.key === "Enter" && click(event));
  const rescale = (factor) => {
    zoom = Math.min(3, Math.max(0.1, canvas.firstChild.dataset.scale * factor));
    drawNetwork();
  };
  byId("smaller").onclick = () => rescale(0.8);
  byId("larger").onclick = () => rescale(1.25);
  byId("explode").onclick = () => change({ net: ["all"] });
  byId("gather").onclick = () => change({ net: null });
  const types = new Set(
    data.network.edges.map((edge) => edge.dtype).filter((x) => typeClass(x) !== "other"),
  );
  byId("legend").append(
    "+ opens a box. W is work, Q is bytes moved. Arrows:",
    ...[...types].map((type) => html("span", { class: `swatch ${typeClass(type)}` }, type)),
  );
}
