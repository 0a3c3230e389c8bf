// Asks for the current view once a second, and says plainly when what it shows is out of date.
import { address, count, link, place, table, tag, text, update } from "./dom.js";
import { drawLinks, graph } from "./graph.js";
import { groups, list, vat } from "./lists.js";

const TIMEOUT_MS = 3000, RATE_SECONDS = 4;
const main = document.querySelector("main"), banner = document.getElementById("trouble");
let history = [], timer = null, looks = 0, updatedAt = null;

function overview(data) {
  // Rates come from a few seconds of running, since a slow step commits seldom.
  history = data.running ? [...history.filter((old) => old.time > data.time - RATE_SECONDS), data] : [];
  const earlier = history.length > 1 ? history[0] : null;
  const counts = ["vat", "message", "method", "timer", "effect"].map((noun) => count(data[`${noun}s`], noun));
  const heading = (kind, name, ...more) =>
    tag("h2", "", link("vat", { id: data.ids[`${kind} ${name}`] }, text(name)), ...more);
  return [
    tag("p", { "data-key": "counts" }, counts.join(", ")),
    data.hosts.length > 0 && tag("section", { "data-key": "hosts" },
      table(["Host", "Machine", "Process", "Restarts", "Trouble"], data.hosts.map((host) =>
        [host.name, text(host.machine), `${host.pid ?? "down"}`, `${host.restarts}`, tag("span", "bad", host.trouble)]))),
    data.failing > 0 && groups(data),
    ...data.jobs.map((job) => {
      const state = data.state === "not answering" && job.state === "running" ? data.state : job.state;
      return tag("section", { "data-key": `job ${job.name}` },
        heading("job", job.name, tag("small", state, job.last_state ? `stopped; it was ${job.last_state}` : state)),
        job.error && tag("pre", { "data-key": "error" }, text(job.error)),
        graph(job, earlier?.jobs.find((other) => other.name === job.name), data.time - earlier?.time));
    }),
    ...data.services.map(({ name, workers, transactions: own }) => tag("section", { "data-key": `service ${name}` },
      heading("service", name, tag("small", "", `a service with ${count(workers, "worker")}`)),
      own && tag("p", "", `${count(own.committed, "transaction")}, ${own.failed} failed, ${count(own.conflicts, "conflict")}`,
        ...own.conflict_keys.slice(0, 3).flatMap(([key, n]) => [`; ${n} at `, text(key)])))),
  ];
}

function draw(view, data) {
  const state = data.state[0].toUpperCase() + data.state.slice(1);
  const parts = [
    tag("h1", "", "anabranch", tag("small", "", text(data.store))),
    tag("nav", "", tag("b", { id: "state", class: data.running ? "running" : "bad" }, state),
      link("state", {}, "Overview"), link("list", {}, `Stuck (${data.failing.toLocaleString("en")})`),
      link("list", { all: "1" }, "All vats")),
    ...{ state: overview, list, vat }[view](data),
  ];
  update(main, tag("main", "", ...parts));
  main.querySelectorAll(".graph").forEach(drawLinks);
}

function warn(message) {
  banner.hidden = !message;
  if (message && banner.textContent !== message) banner.textContent = message;
  main.classList.toggle("stale", Boolean(message));
}

async function look() {
  clearTimeout(timer);
  const number = ++looks, { key, view, query } = place(), started = performance.now();
  try {
    const options = { headers: { Authorization: `Bearer ${key}` }, signal: AbortSignal.timeout(TIMEOUT_MS) };
    const response = await fetch(`${view}?${query}`, options);
    if (!response.ok) throw new Error(await response.text());
    const data = await response.json();
    if (number !== looks) return;
    draw(view, data);
    updatedAt = new Date().toLocaleTimeString("en-GB");
    warn(data.state === "not answering" && "The program holds the store but does not answer. It may be frozen.");
  } catch (error) {
    if (number !== looks) return;
    const why = error.name === "Error" ? error.message : "The dashboard's process does not answer.";
    warn(`Not up to date${updatedAt ? ` since ${updatedAt}` : ""}. ${why}`);
    history = [];
    const state = document.getElementById("state");
    if (state) Object.assign(state, { textContent: "Unknown", className: "bad" });
  }
  // A store that is slow to read is asked less often.
  timer = setTimeout(look, Math.min(Math.max(1000, 10 * (performance.now() - started)), banner.hidden ? 3000 : 1000));
}

main.addEventListener("input", (event) => {
  const { page, ...query } = Object.fromEntries(place().query);
  location.replace(address("list", { ...query, search: event.target.value }));
});
addEventListener("hashchange", look);
look();
