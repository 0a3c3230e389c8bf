// Draws /state once a second. All that comes from the store goes in as text, never as markup.
"use strict";

const SVG = "http://www.w3.org/2000/svg";
const number = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
let last = null;

function tag(name, className, ...children) {
  const element = Object.assign(document.createElement(name), { className });
  element.append(...children.filter(Boolean));
  return element;
}

function table(titles, rows) {
  const row = (cell, values) => tag("tr", "", ...values.map((value) => tag(cell, "", value)));
  return tag("table", "", row("th", titles), ...rows.map((values) => row("td", values)));
}

// Each worker's share of what came since the last look, or of all, where nothing did.
function loads(node, before) {
  const recent = node.workers.map((w, n) => w.load - (before?.workers[n]?.load ?? w.load));
  const heights = recent.some((n) => n > 0) ? recent : node.workers.map((w) => w.load);
  const most = Math.max(1, ...heights);
  return tag("div", "loads", ...node.workers.map((worker, n) => {
    const peers = heights.filter((_, other) => node.workers[other].role === worker.role);
    const fair = peers.reduce((a, b) => a + b) / peers.length;
    const bar = tag("div", heights[n] > 1.4 * fair ? "hot" : "");
    bar.style.height = `${(100 * Math.max(0, heights[n])) / most}%`;
    bar.title = `${worker.role} on ${worker.host}: ${count(worker.load, "record")}`;
    return bar;
  }));
}

function card(node, before, seconds) {
  const done = (n) => (n.before.length ? n.records_in : n.records_out);
  const rate = before && `${number.format(Math.max(0, done(node) - done(before)) / seconds)} a second`;
  const mark = node.watermark;
  const time = mark > 1e9 && mark < 1e11 ? new Date(mark * 1000).toISOString().slice(0, 19) + "Z" : mark;
  const keys = node.hottest_keys.slice(0, 3).map(([key, share]) => `${key} ${Math.round(100 * share)}%`);
  return tag("div", "node",
    tag("b", "", node.name),
    tag("small", "", node.strategy),
    tag("span", "rate", rate),
    tag("small", "", `${number.format(node.records_in)} in, ${number.format(node.records_out)} out`),
    node.backlog > 0 && tag("span", "", `${number.format(node.backlog)} waiting`),
    node.late > 0 && tag("span", "bad", `${number.format(node.late)} late`),
    mark !== null && tag("small", "", `watermark ${time}`),
    node.held_by && tag("small", "", `held by ${node.held_by}`),
    node.workers.length > 1 && loads(node, before),
    keys.length > 0 && tag("small", "", `hottest: ${keys.join(", ")}`),
    node.advice && tag("small", "bad", node.advice));
}

// Gives the graph, and a function that draws its links once it is on the page.
function graph(job, before, seconds) {
  const depths = new Map(), cards = new Map(), columns = [];
  const earlier = new Map(Object.entries(before?.nodes ?? {}));
  const nodes = new Map(Object.entries(job.nodes));
  const depth = (name) => depths.get(name) ?? depths.set(
    name, Math.max(-1, ...nodes.get(name).before.map(depth)) + 1).get(name);
  for (const [name, node] of nodes) {
    cards.set(name, card(node, earlier.get(name), seconds));
    (columns[depth(name)] ??= tag("div", "column")).append(cards.get(name));
  }
  const links = document.createElementNS(SVG, "svg");
  const middle = (box) => box.offsetTop + box.offsetHeight / 2;
  const link = () => nodes.forEach((node, name) => node.before.forEach((other) => {
    const from = cards.get(other), to = cards.get(name), path = document.createElementNS(SVG, "path");
    const [x, y, u, v] = [from.offsetLeft + from.offsetWidth, middle(from), to.offsetLeft, middle(to)];
    path.setAttribute("d", `M${x} ${y}C${x + 20} ${y} ${u - 24} ${v} ${u} ${v}m-6 -4l6 4l-6 4`);
    links.append(path);
  }));
  return [tag("div", "graph", links, ...columns), link];
}

function draw(state) {
  const main = document.querySelector("main"), linkers = [];
  const scrolled = [...main.querySelectorAll(".graph")].map((element) => element.scrollLeft);
  const counts = ["vat", "message", "timer", "effect"].map((noun) => count(state[noun + "s"], noun));
  const stuck = state.waiting.filter((w) => ["paused", "asleep"].includes(w.state) || w.why.includes("it failed"));
  const parts = [
    tag("h1", "", "anabranch", tag("small", "", state.store)),
    tag("p", "", tag("b", state.running ? "running" : "bad", state.running ? "Running" : "Stopped"),
      `: ${counts.join(", ")}`),
    state.hosts.length > 0 && table(["Host", "Machine", "Process", "Restarts", ""], state.hosts.map((host) => [
      host.name, host.machine, `${host.pid ?? "down"}`, `${host.restarts}`, tag("span", "bad", host.trouble)])),
    stuck.length > 0 && tag("h2", "bad", "Stuck"),
    stuck.length > 0 && table(["Vat", "Host", "Why"], stuck.map((w) => [w.vat, w.host, w.why])),
  ];
  for (const job of state.jobs) {
    const before = last?.jobs.find((other) => other.name === job.name);
    const [picture, link] = graph(job, before, state.time - last?.time);
    const shown = job.state === "running" && !state.running ? "stopped" : job.state;
    parts.push(tag("h2", "", job.name, tag("small", shown, shown)), job.error && tag("pre", "", job.error), picture);
    linkers.push(link);
  }
  main.replaceChildren(...parts.filter(Boolean));
  linkers.forEach((link) => link());
  main.querySelectorAll(".graph").forEach((element, n) => (element.scrollLeft = scrolled[n] ?? 0));
  last = state;
}

async function look() {
  const trouble = document.getElementById("trouble");
  try {
    const response = await fetch("state", { headers: { Authorization: `Bearer ${location.hash.slice(1)}` } });
    if (!response.ok) throw new Error(await response.text());
    const state = await response.json();
    if (getSelection().isCollapsed) draw(state); // so that an error can be copied
    trouble.hidden = true;
  } catch (error) {
    trouble.textContent = `Not up to date. ${error.message}`;
    trouble.hidden = false;
  }
  setTimeout(look, 1000);
}

look();
