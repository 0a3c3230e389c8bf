// A job's nodes as cards in columns. A link that skips a column gets a lane there, so none crosses a card.
import { clock, count, tag, text } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";
const number = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const SLOW = 0.5; // of one core

// Each worker's share of what came since the last look, or of all, where nothing did.
function loads(node, before) {
  const recent = node.workers.map((w, n) => w.load - (before?.workers[n]?.load ?? w.load));
  const heights = recent.some((n) => n > 0) ? recent : node.workers.map((w) => w.load);
  const most = Math.max(1, ...heights);
  return tag("div", "loads", ...node.workers.map((worker, n) => {
    const peers = heights.filter((_, other) => node.workers[other].role === worker.role);
    const fair = peers.reduce((a, b) => a + b) / peers.length;
    const title = `${worker.role} on ${worker.host}: ${count(worker.load, "record")}`;
    const bar = tag("div", { class: heights[n] > 1.4 * fair && "hot", title });
    bar.style.height = `${(100 * Math.max(0, heights[n])) / most}%`;
    return bar;
  }));
}

function card(node, before, seconds, mark) {
  const done = (n) => (n.before.length ? n.records_in : n.records_out);
  const rate = before && `${number.format(Math.max(0, done(node) - done(before)) / seconds)} a second`;
  const time = node.watermark > 1e9 && node.watermark < 1e11 ? clock(node.watermark) : node.watermark;
  const behind = node.seconds_behind >= 2 ? `behind its input for ${Math.round(node.seconds_behind)} s` : "no lag";
  const line = (key, name, className, ...parts) => tag(name, { class: className, "data-key": key }, ...parts);
  return tag("div", { class: `node ${mark ? "marked" : ""}`, "data-key": `node ${node.name}` },
    line("name", "b", "", text(node.name)),
    mark && line("mark", "b", "bad", mark),
    line("strategy", "small", "", text(node.strategy)),
    rate && line("rate", "span", "rate", rate),
    line("counts", "small", "", `${number.format(node.records_in)} in, ${number.format(node.records_out)} out`),
    node.seconds_behind !== null && line("lag", "span", node.seconds_behind >= 2 ? "bad" : "", behind),
    node.backlog > 0 && line("backlog", "span", "", `${number.format(node.backlog)} waiting`),
    node.late > 0 && line("late", "span", "bad", `${number.format(node.late)} late`),
    time !== null && line("time", "small", "", `watermark ${time}`),
    node.held_by && line("held", "small", "", "held by ", text(node.held_by)),
    node.workers.length > 1 && loads(node, before),
    ...node.hottest_keys.slice(0, 3).map(([key, share], n) =>
      line(`key ${n}`, "small", "key", `${Math.round(100 * share)}% `, text(key))),
    node.decisions.length > 0 && line("decision", "small", "", text(node.decisions.at(-1)[1])),
    node.advice && line("advice", "small", "bad", node.advice));
}

// `earlier` is the same job some `seconds` ago, if it has been running since.
export function graph(job, earlier, seconds) {
  const nodes = new Map(Object.entries(job.nodes)), before = new Map(Object.entries(earlier?.nodes ?? {}));
  const depths = new Map(), columns = [], links = [];
  const depth = (name) => depths.get(name) ?? depths.set(
    name, Math.max(-1, ...nodes.get(name).before.map(depth)) + 1).get(name);
  const column = (n) => (columns[n] ??= tag("div", "column"));
  const busy = (node) => (node.seconds - (before.get(node.name)?.seconds ?? node.seconds)) / seconds || 0;
  const busiest = Math.max(...[...nodes.values()].map(busy));
  for (const [name, node] of nodes) {
    const slow = busy(node) === busiest && busiest > SLOW && `slowest step: ${Math.round(100 * busiest)}% of a core`;
    column(depth(name)).append(card(node, before.get(name), seconds, name === job.paused_by ? "paused the job" : slow));
    for (const other of node.before) {
      const stops = [`node ${other}`];
      for (let n = depth(other) + 1; n < depth(name); n++) {
        stops.push(`lane ${n} ${links.length}`);
        column(n).append(tag("div", { class: "lane", "data-key": stops.at(-1) }));
      }
      links.push([...stops, `node ${name}`]);
    }
  }
  const attributes = { class: "graph", tabindex: "0", "data-key": `graph ${job.name}`, "data-links": JSON.stringify(links) };
  return tag("div", attributes, document.createElementNS(SVG, "svg"), ...columns);
}

// Once the cards are on the page.
export function drawLinks(element) {
  const boxes = new Map([...element.querySelectorAll(".node, .lane")].map((box) => [box.dataset.key, box]));
  const middle = (box) => box.offsetTop + box.offsetHeight / 2;
  element.querySelector("svg").replaceChildren(...JSON.parse(element.dataset.links).map((keys) => {
    const stops = keys.map((key) => boxes.get(key)), path = document.createElementNS(SVG, "path");
    const pieces = stops.slice(1).map((to, n) => {
      const [x, y, u, v] = [stops[n].offsetLeft + stops[n].offsetWidth, middle(stops[n]), to.offsetLeft, middle(to)];
      return `${n ? "L" : "M"}${x} ${y}C${x + 20} ${y} ${u - 20} ${v} ${u} ${v}`;
    });
    path.setAttribute("d", `${pieces.join("")}m-6 -4l6 4l-6 4`);
    return path;
  }));
}
