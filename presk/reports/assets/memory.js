// The memory panel. With run-time dimensions every figure is a value of the compiler's polynomials.

import {
  byId,
  bytes,
  change,
  data,
  formula,
  html,
  percent,
  shape,
  state,
  total,
} from "./shared.js";

const WIDTHS = { f64: 8, f32: 4, bf16: 2, f16: 2, int8: 1, int4: 0.5 };
const { symbolic, cache, step: steps } = data.memory;
const groupOf = (name) => name.split(".")[1] ?? name;
const parameterGroups = Map.groupBy(data.memory.params.leaves, (leaf) => groupOf(leaf.name));
const dimensions = Object.keys(symbolic?.values ?? {});

export const isAsCompiled = () =>
  dimensions.every((name) => lengthOf(name) === symbolic.values[name]);

function lengthOf(name) {
  const given = Math.trunc(Number(state.mdims.get(name)));
  return given >= 1 ? Math.min(given, symbolic.bounds[name] ?? 2 ** 31) : symbolic.values[name];
}

function evaluate(polynomial, values) {
  return total(polynomial, ([exponents, coefficient]) => {
    const [above, below = 1] = String(coefficient).split("/");
    return (
      exponents.reduce((product, n, at) => (n ? product * values[at] ** n : product), above) / below
    );
  });
}

export function fromPolynomials(length = lengthOf) {
  const plain = symbolic.names.map((name) => (symbolic.ceilings[name] ? 0 : length(name)));
  const values = symbolic.names.map((name, at) => {
    const ceiling = symbolic.ceilings[name];
    return ceiling ? Math.ceil(evaluate(ceiling[0], plain) / ceiling[1]) : plain[at];
  });
  const sized = symbolic.bufs.map((buffer) => ({ ...buffer, size: evaluate(buffer.poly, values) }));
  const made = sized.filter((buffer) => !buffer.input);
  const live = Array.from({ length: Math.max(symbolic.calls.length, 1) }, () => 0);
  for (const { first, last, size } of made) for (let n = first; n <= last; n++) live[n] += size;
  const peak = Math.max(...live);
  const [at, shares] = [live.indexOf(peak), new Map()];
  for (const { call, size } of made.filter(({ first, last }) => first <= at && at <= last)) {
    const parts = call ? call.split("/") : [];
    for (const path of parts.map((_, n) => parts.slice(0, n + 1).join("/"))) {
      shares.set(path, (shares.get(path) ?? 0) + size);
    }
  }
  const given = new Map(
    sized.filter((buffer) => buffer.input).map(({ name, size }) => [name, size]),
  );
  const peaks = symbolic.peaks.map((each) => evaluate(each.poly, values));
  return {
    live,
    peak,
    at,
    shares,
    given,
    peaks,
    inputs: evaluate(symbolic.inputs, values),
    calls: symbolic.calls,
  };
}

export function countedMemory() {
  if (symbolic) return fromPolynomials();
  const { live, peak, at, inputs, calls } = data.memory;
  const shares = new Map(calls.map((call) => [call.path, call.share]));
  return { live, peak, at, inputs, shares, given: new Map(), peaks: [], calls: [] };
}

function parameterBytes(counted) {
  const sums = { compiled: 0, chosen: 0 };
  for (const [group, leaves] of parameterGroups) {
    const width = Object.hasOwn(WIDTHS, state.mtypes.get(group)) && WIDTHS[state.mtypes.get(group)];
    for (const leaf of leaves) {
      const own = isAsCompiled() ? leaf.bytes : (counted.given.get(leaf.name) ?? leaf.bytes);
      sums.compiled += own;
      sums.chosen += width ? Math.ceil((leaf.count * width * own) / (leaf.bytes || 1)) : own;
    }
  }
  return sums;
}

function cacheBytes() {
  const known = (name, usual) => (dimensions.includes(name) ? lengthOf(name) : usual);
  const positions = Math.ceil(known(cache.time, cache.length) / cache.granule) * cache.granule;
  const sequences = cache.batch.reduce((product, name) => product * known(name, 1), 1);
  return sequences * (positions * cache.per_position + cache.fixed);
}

function curve({ live, peak, at, calls }) {
  const [width, height] = [1000 / live.length, 200];
  const bars = live.map((size, n) => {
    const own = (height * size) / (peak || 1);
    const place = { x: n * width, y: height - own, width: width * 0.9, height: own };
    const title = shape("title", {}, `launch ${n}, ${calls[n] || "the entry"}: ${bytes(size)}`);
    return shape("rect", { ...place, class: n === at && "peak" }, title);
  });
  return shape(
    "svg",
    { id: "curve", viewBox: `0 0 1000 ${height}`, preserveAspectRatio: "none" },
    bars,
  );
}

function tile(name, size, remark) {
  const attributes = { class: "tile", "data-figure": name, "data-bytes": String(size) };
  return html(
    "div",
    attributes,
    html("span", {}, name),
    html("strong", {}, bytes(size)),
    html("small", {}, remark),
  );
}

function shareRows({ shares, peak }) {
  return [...shares]
    .filter(([, size]) => size)
    .sort(([first], [second]) => (first < second ? -1 : 1))
    .map(([path, size]) => {
      const [parts, bar] = [
        path.split("/"),
        html("span", { class: "gauge memory" }, `${bytes(size)}, ${percent(size, peak)}`),
      ];
      bar.style.setProperty("--share", `${(100 * size) / peak}%`);
      const name = html("code", {}, `${"  ".repeat(parts.length - 1)}${parts.at(-1)}`);
      return html("div", { class: "share" }, name, bar);
    });
}

function stepTable() {
  const names = {
    params: "parameters",
    moments: "moments",
    others: "batch",
    gradients: "gradient",
  };
  const terms = Object.entries({
    ...names,
    kept: "kept for the backward",
    temporaries: "temporaries",
  });
  const row = (tag, name, cells) =>
    html(
      "tr",
      {},
      html(tag, {}, name),
      cells.map((cell) => html(tag, { class: "right" }, cell)),
    );
  return html(
    "table",
    {},
    row(
      "th",
      "at the peak",
      steps.map((each) => each.remat),
    ),
    terms.map(([key, name]) =>
      row(
        "td",
        name,
        steps.map((each) => bytes(each.terms[key])),
      ),
    ),
    row(
      "th",
      "in all",
      steps.map((each) => bytes(each.peak)),
    ),
  );
}

export function drawMemory() {
  if (!byId("counted")) buildMemory();
  const counted = countedMemory();
  const { compiled, chosen } = parameterBytes(counted);
  const place = counted.calls[counted.at] ?? data.memory.call;
  const formulas = (symbolic?.peaks ?? []).map((each, n) =>
    html(
      "div",
      { class: counted.peaks[n] === counted.peak ? "candidate largest" : "candidate" },
      formula(each.tex, each.text),
      html("small", {}, `${bytes(counted.peaks[n])} at ${each.call || each.site}`),
    ),
  );
  const isOther = isAsCompiled() && counted.peak !== data.memory.peak;
  byId("counted").replaceChildren(
    html(
      "div",
      { class: "tiles" },
      tile("parameters", chosen, `${data.memory.params.count.toLocaleString("en")} numbers`),
      tile("peak", counted.peak, `at ${place || "the entry"}`),
      tile(
        "needs",
        counted.inputs - compiled + chosen + counted.peak,
        "all arguments, and the peak",
      ),
      cache?.states?.length &&
        tile("KV cache", cacheBytes(), `when served: ${bytes(cache.per_position)} a position`),
    ),
    html(
      "div",
      {},
      isOther &&
        html(
          "p",
          { class: "note" },
          `With its dimensions fixed it compiles otherwise, to a peak of ${bytes(data.memory.peak)}.`,
        ),
      html(
        "h2",
        {},
        "Live bytes at each launch",
        html("small", {}, "a layer of a stack is shown once"),
      ),
      curve(counted),
      html("h2", {}, "Who made what is live at the peak"),
      shareRows(counted),
      dimensions.length &&
        html(
          "h2",
          {},
          "The peak in bytes",
          html("small", {}, formulas.length > 1 && "the largest of these"),
        ),
      dimensions.length && formulas,
      steps && [
        html("h2", {}, "A training step", html("small", {}, "at the compiled dimensions")),
        stepTable(),
      ],
    ),
  );
  for (const input of byId("memory").querySelectorAll("[data-dim]"))
    input.value = lengthOf(input.dataset.dim);
  for (const menu of byId("memory").querySelectorAll("select"))
    menu.value = state.mtypes.get(menu.name) ?? "";
}

function withEntry(map, name, value) {
  const changed = new Map(map).set(name, value);
  if (!value) changed.delete(name);
  return changed;
}

function buildMemory() {
  const sliders = dimensions.map((name) => {
    const max = symbolic.bounds[name] ?? Math.max(64, 8 * symbolic.values[name]);
    const oninput = ({ target }) =>
      target.value && change({ mdims: withEntry(state.mdims, name, target.value) });
    const input = (type) =>
      html("input", { type, min: 1, max, "data-dim": name, "aria-label": name, oninput });
    return html(
      "div",
      { class: "control" },
      html("code", {}, name),
      input("range"),
      input("number"),
    );
  });
  const menus = [...parameterGroups].map(([name, leaves]) => {
    const onchange = ({ target }) =>
      change({ mtypes: withEntry(state.mtypes, name, target.value) });
    const own = html(
      "option",
      { value: "" },
      `${[...new Set(leaves.map((leaf) => leaf.type))]}, as compiled`,
    );
    const others = Object.keys(WIDTHS).map((type) => html("option", { value: type }, type));
    return html(
      "label",
      { class: "control" },
      html("code", {}, name),
      html("select", { name, onchange }, own, others),
    );
  });
  const remark = "Another type counts only the numbers: no scales, and no check of its error.";
  byId("memory").append(
    html(
      "div",
      { id: "controls" },
      sliders.length && [html("h2", {}, "Dimensions"), ...sliders],
      menus.length && [html("h2", {}, "Stored types"), ...menus, html("small", {}, remark)],
    ),
    html("div", { id: "counted" }),
  );
}
