// The document of explain.md, a section at a time.

import { byId, data, html } from "./shared.js";

function blockNode(block) {
  if (block.kind === "code") return html("pre", {}, block.text);
  if (block.kind === "attach")
    return html("p", { class: "attached" }, html("code", {}, block.path), `: ${block.text}`);
  if (block.kind !== "table") return html("p", { class: block.kind }, block.text);
  const row = (tag, cells) =>
    html(
      "tr",
      {},
      cells.map((cell, n) => html(tag, { class: block.align[n] }, cell)),
    );
  const table = html(
    "table",
    {},
    row("th", block.header),
    block.rows.map((cells) => row("td", cells)),
  );
  return html("div", { class: "wide" }, table);
}

function contents(section) {
  const inner = section.sections.flatMap((each) => [
    html("h3", {}, `${each.number} ${each.title}`),
    ...contents(each),
  ]);
  return [
    html("p", { class: "purpose" }, section.purpose),
    ...section.blocks.map(blockNode),
    ...inner,
  ];
}

export function drawReport() {
  if (byId("report").firstChild) return;
  const header = {
    number: "",
    title: "Parameters and files",
    blocks: data.document.header,
    sections: [],
  };
  const sections = [...data.document.sections, header].map((section, n) => {
    const node = html(
      "details",
      { open: n === 0 && "" },
      html("summary", {}, `${section.number} ${section.title}`),
    );
    const fill = () => node.children.length === 1 && node.append(...contents(section));
    node.addEventListener("toggle", fill);
    if (node.open) fill();
    return node;
  });
  byId("report").append(...sections);
}
