// Draws the report. Names from the model only ever become text nodes.
"use strict";
const plan = JSON.parse(document.getElementById("facts").textContent);
const byId = (id) => document.getElementById(id);
const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);
const most = (items, amount) => items.reduce((best, item) => Math.max(best, amount(item)), 0);
const WIDTH = 1180, LEFT = 84, SPAN = WIDTH - LEFT - 10;

function fill(element, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element[key] = value;
    else element.setAttribute(key, value);
  }
  for (const child of children.flat(2)) element.append(child);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function scaled(value, base, units) {
  let unit = 0;
  for (; value >= 999.5 && unit + 1 < units.length; unit++) value /= base;
  return Number(value.toPrecision(3)) + units[unit];
}
const bytes = (value) => scaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
const count = (value) => scaled(value, 1000, ["", " K", " M", " G", " T", " P"]);
const time = (seconds) => scaled(seconds * 1e9, 1000, [" ns", " µs", " ms", " s"]);
const shorten = (text, length) => (text.length > length ? text.slice(0, length - 1) + "…" : text);
const launchText = (i) => `launch ${i}: ${plan.kernels[plan.timeline[i].kernel].kernel}  ${plan.timeline[i].label}`;

function drawHeader() {
  const mesh = Object.entries(plan.mesh).filter(([, size]) => size > 1).map(([axis, size]) => `${axis} ${size}`);
  byId("title").textContent = document.title = plan.name;
  byId("subtitle").textContent = `One ${plan.step === "train" ? "training step" : "forward pass"} on ${plan.target}` +
    (plan.autocast === "none" ? "" : `, autocast to ${plan.autocast}`) + (mesh.length ? `, as rank 0 of ${mesh.join(" × ")} sees it` : "");
  byId("summary").textContent = plan.summary;
  const figures = [[count(plan.parameters), "parameters"], [bytes(plan.peak_bytes), "peak memory"], [count(plan.flops), "FLOPs"],
    [plan.launches, `launches of ${plan.unique_kernels} kernels`], [sum(Object.values(plan.collectives), (n) => n), "collectives"]];
  fill(byId("figures"), {}, figures.map(([value, what]) => html("div", {}, html("b", {}, value), what)));
}

// What is seen inside the module `path`: its nodes, a box for each module in it, and one for each thing that it reads.
function foldGraph(path) {
  const boxes = new Map(), owners = [];
  const boxFor = (key, facts) => boxes.get(key) ?? boxes.set(key, { reads: new Set(), parameters: 0, ...facts }).get(key);
  const childOf = (node) => node.module.slice(path.length).split(".")[0];
  plan.nodes.forEach((node, i) => {
    if (!node.module.startsWith(path)) return;
    const [, name, op] = /^node '(.*)' \((.*)\)$/s.exec(node.label) ?? [, node.label, node.kind];
    const inner = node.module === path ? null : `${path}${childOf(node)}.`;
    const box = (owners[i] = inner ? boxFor(inner, { name: childOf(node), module: inner })
      : boxFor(i, { name: name.startsWith(path) ? name.slice(path.length) : name, op, source: node.source }));
    box.shape = node.shape;
    if (node.kind === "param") box.parameters += node.shape.reduce((a, b) => a * b, 1);
    for (const from of node.reads) {
      const other = plan.nodes[from];
      const source = owners[from] ?? boxFor(-1 - from, { name: other.label.replace(/^node '(.*)' .*$/s, "$1"), op: "outside", shape: other.shape, outside: true });
      if (source !== box) box.reads.add(source);
    }
  });
  return [...boxes.values()];
}

// Each box goes below all that it reads. Folding can make cycles, which are cut where they close.
function layOut(boxes) {
  const depthOf = (box) => {
    if (box.depth === undefined) {
      box.depth = 0;
      box.depth = most([...box.reads], (source) => depthOf(source) + 1);
    }
    return box.depth;
  };
  boxes.forEach(depthOf);
  for (const box of boxes.filter((candidate) => !candidate.reads.size)) {
    const readers = boxes.filter((other) => other.reads.has(box));
    if (readers.length) box.depth = readers.reduce((least, reader) => Math.min(least, reader.depth), Infinity) - 1;
  }
  const rows = [];
  for (const box of [...boxes].sort((a, b) => !a.reads.size - !b.reads.size)) (rows[box.depth] ??= []).push(box);
  return rows.filter(Boolean);
}

const BOX = { width: 250, height: 42, gapX: 26, gapY: 20 };

function drawBox(box) {
  const flops = box.module ? sum(plan.timeline.filter((l) => l.module.startsWith(box.module)), (l) => plan.kernels[l.kernel].flops) : 0;
  const detail = `${box.module ? count(box.parameters) + " params" : box.op}  [${box.shape.join(", ")}]`;
  return svg("g", { transform: `translate(${box.x} ${box.y})`, ...(box.module && { class: "opens", onclick: () => drawGraph(box.module) }) },
    svg("title", {}, `${box.name}\n${detail}\n${box.source ?? ""}`),
    svg("rect", { class: `box ${box.module ? "module" : box.outside || !box.reads.size ? "outside" : ""}`, width: BOX.width, height: BOX.height, rx: 6 }),
    svg("rect", { class: "forward", x: 4, y: BOX.height - 5, height: 3, width: ((BOX.width - 8) * flops) / (plan.flops || 1) }),
    svg("text", { class: "name", x: 10, y: 17 }, shorten(box.name, 28) + (box.module ? " ▸" : "")),
    svg("text", { class: "faint", x: 10, y: 32 }, shorten(detail, 40)));
}

// An edge that skips rows goes round the side.
function drawEdge(from, to) {
  const [x1, y1, x2, y2] = [from.x + BOX.width / 2, from.y + BOX.height, to.x + BOX.width / 2, to.y];
  if (y2 > y1 && y2 - y1 <= BOX.gapY) return svg("path", { class: "edge", d: `M${x1} ${y1}C${x1} ${y2} ${x2} ${y1} ${x2} ${y2}` });
  const [a, b] = [from, to].map((box) => box.y + BOX.height / 2), side = Math.min(from.x, to.x) - Math.min(30 + Math.abs(b - a) / 4, 150);
  return svg("path", { class: "edge", d: `M${from.x} ${a}C${side} ${a} ${side} ${b} ${to.x} ${b}` });
}

function drawGraph(path) {
  const boxes = foldGraph(path), rows = layOut(boxes);
  const step = BOX.width + BOX.gapX, width = Math.max(most(rows, (row) => row.length) * step + 280, WIDTH - 20);
  rows.forEach((row, depth) => row.forEach((box, i) => {
    box.x = (width - row.length * step) / 2 + i * step;
    box.y = 8 + depth * (BOX.height + BOX.gapY);
  }));
  byId("graph").replaceChildren(svg("svg", { width, height: rows.length * (BOX.height + BOX.gapY) },
    boxes.map((box) => [...box.reads].map((source) => drawEdge(source, box))), boxes.map(drawBox)));
  const names = path.split(".").slice(0, -1);
  byId("trail").replaceChildren(...[plan.name, ...names].map((name, depth) =>
    html("button", { onclick: () => drawGraph(names.slice(0, depth).map((part) => part + ".").join("")) }, shorten(name, 40))));
}

function drawTable(table, columns, rows, { sortedBy = 0, details } = {}) {
  const key = columns[sortedBy].value, cell = (column) => ({ class: column.show ? "number" : "" });
  const sorted = [...rows].sort((a, b) => (columns[sortedBy].show ? key(b) - key(a) : key(a).localeCompare(key(b))));
  const toggle = (row) => (event) => {
    const line = event.currentTarget;
    if (line.nextSibling?.className === "details") line.nextSibling.remove();
    else line.after(html("tr", { class: "details" }, html("td", { colspan: columns.length }, details(row))));
  };
  table.replaceChildren(html("thead", {}, html("tr", {}, columns.map((column, i) =>
      html("th", { ...cell(column), onclick: () => drawTable(table, columns, rows, { sortedBy: i, details }) }, column.title + (i === sortedBy ? " ▾" : ""))))),
    html("tbody", {}, sorted.map((row) => html("tr", details ? { class: "opens", onclick: toggle(row) } : {},
      columns.map((column) => html("td", cell(column), (column.show ?? String)(column.value(row))))))));
}

const legend = (kinds, y) => kinds.map((kind, i) =>
  [svg("rect", { class: kind, x: LEFT + i * 110, y, width: 11, height: 11 }), svg("text", { x: LEFT + 16 + i * 110, y: y + 10 }, kind)]);
const pointer = (event) => ((event.clientX - event.currentTarget.getBoundingClientRect().left) * WIDTH / event.currentTarget.clientWidth - LEFT) / SPAN;

function drawMemory(launch) {
  const TOP = 28, HEIGHT = 200, launches = Math.max(plan.launches, 1);
  const x = (i) => LEFT + (SPAN * i) / launches, y = (size) => TOP + HEIGHT * (1 - size / (plan.arena_bytes || 1));
  const kinds = ["input", "gradient", "activation", "update", "gathered"].filter((kind) => plan.buffers.some((b) => b.kind === kind));
  const stacked = new Array(launches).fill(0);
  const areas = kinds.map((kind) => {
    for (const b of plan.buffers) if (b.kind === kind) for (let i = b.first; i <= b.last; i++) stacked[i] += b.bytes;
    return svg("path", { class: kind, d: `M${x(0)} ${y(0)}${stacked.map((size, i) => `V${y(size)}H${x(i + 1)}`).join("")}V${y(0)}` });
  });
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((share) => [
    svg("line", { class: "rule", x1: LEFT, x2: LEFT + SPAN, y1: y(share * plan.arena_bytes), y2: y(share * plan.arena_bytes) }),
    svg("text", { class: "faint", x: LEFT - 8, y: y(share * plan.arena_bytes) + 4, "text-anchor": "end" }, bytes(share * plan.arena_bytes)),
    svg("text", { class: "faint", x: x(share * launches), y: y(0) + 16, "text-anchor": share === 1 ? "end" : "middle" }, `launch ${Math.round(share * (launches - 1))}`)]);
  const choose = (event) => drawMemory(Math.min(Math.max(Math.floor(pointer(event) * launches), 0), launches - 1));
  byId("memory").replaceChildren(svg("svg", { viewBox: `0 0 ${WIDTH} ${TOP + HEIGHT + 24}`, class: "opens", onclick: choose }, ticks, areas.reverse(), legend(kinds, 4),
    svg("text", { class: "faint", x: LEFT + SPAN, y: 14, "text-anchor": "end" }, `always there: ${bytes(plan.weight_bytes)} of weights, ${bytes(plan.optimizer_bytes)} of optimizer state`),
    svg("line", { class: "marker", x1: x(launch + 0.5), x2: x(launch + 0.5), y1: TOP - 6, y2: y(0) })));
  const alive = plan.buffers.filter((b) => b.first <= launch && launch <= b.last);
  byId("alive-title").textContent = `${bytes(sum(alive, (b) => b.bytes))} in ${alive.length} tensors, alive at ${launch === plan.peak_launch ? "the peak, " : ""}` +
    (plan.launches ? shorten(launchText(launch), 110) : "the start");
  drawTable(byId("alive"), [{ title: "tensor", value: (b) => b.name }, { title: "type", value: (b) => b.type }, { title: "kind", value: (b) => b.kind },
    { title: "size", value: (b) => b.bytes, show: bytes }, { title: "from launch", value: (b) => b.first, show: String }, { title: "to", value: (b) => b.last, show: String }], alive, { sortedBy: 3 });
}

const stepSeconds = most(plan.timeline, (l) => l.start + l.seconds) || 1e-9;

function drawTimeline(from, to) {
  const lanes = plan.timeline.some((l) => l.phase === "collective") ? ["compute", "collectives"] : ["compute"];
  const x = (t) => LEFT + SPAN * Math.min(Math.max((t - from) / (to - from), 0), 1), bottom = 28 + 44 * lanes.length;
  const bars = plan.timeline.map((l, i) => l.start > to || l.start + l.seconds < from ? [] :
    svg("rect", { class: l.phase, x: x(l.start), width: Math.max(x(l.start + l.seconds) - x(l.start) - 0.3, 0.3), y: l.phase === "collective" ? 72 : 28, height: 36 },
      svg("title", {}, `${launchText(i)}\n${time(l.seconds)}`)));
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((share) =>
    svg("text", { class: "faint", x: LEFT + SPAN * share, y: bottom + 8, "text-anchor": share === 1 ? "end" : "middle" }, time(from + share * (to - from))));
  let grabbed;
  const release = (event) => {
    const [a, b] = [grabbed, pointer(event)].map((share) => from + Math.max(share, 0) * (to - from));
    if (Math.abs(a - b) > (to - from) / 200) drawTimeline(Math.min(a, b), Math.max(a, b));
  };
  byId("timeline").replaceChildren(svg("svg", { viewBox: `0 0 ${WIDTH} ${bottom + 16}`, onmousedown: (event) => { grabbed = pointer(event); }, onmouseup: release, ondblclick: () => drawTimeline(0, stepSeconds) },
    legend([...new Set(plan.timeline.map((l) => l.phase))], 4), bars, ticks,
    lanes.map((lane, i) => svg("text", { x: LEFT - 8, y: 50 + 44 * i, "text-anchor": "end" }, lane))));
}

function drawKernels() {
  const wanted = byId("filter").value.toLowerCase();
  plan.kernels.forEach((k, number) => Object.assign(k, { number, seconds: 0 }));
  for (const l of plan.timeline) plan.kernels[l.kernel].seconds += l.seconds;
  drawTable(byId("kernels"), [{ title: "#", value: (k) => k.number, show: String }, { title: "work", value: (k) => shorten(k.kernel, 64) },
    { title: "first for", value: (k) => shorten(k.nodes[0] ?? "", 56) }, { title: "launches", value: (k) => k.launches, show: String },
    { title: "FLOPs", value: (k) => k.flops, show: count }, { title: "traffic", value: (k) => k.bytes, show: bytes },
    { title: "modelled share", value: (k) => k.seconds / stepSeconds, show: (share) => `${(100 * share).toFixed(1)}%` }],
  plan.kernels.filter((k) => [k.kernel, ...k.nodes].some((text) => text.toLowerCase().includes(wanted))),
  { sortedBy: 6, details: (k) => [k.nodes.join("\n"), k.source].filter(Boolean).map((text) => html("pre", {}, text)) });
}

drawHeader();
drawGraph("");
drawMemory(plan.peak_launch);
drawTimeline(0, stepSeconds);
drawKernels();
byId("filter").oninput = drawKernels;
