// What is failing, lists of vats, and the page of one.
import { clock, count, link, place, table, tag, text } from "./dom.js";

const FAILING = ["paused", "asleep", "failed", "retrying", "hanging"];
const stateOf = (state) => tag("span", FAILING.includes(state) ? "bad" : "", state);
const section = (title, ...parts) => tag("section", { "data-key": title }, tag("h2", "", title), ...parts);

export function groups(data) {
  const { commonest, count: kinds } = data.groups;
  return section("Stuck",
    tag("p", "", link("list", {}, `${data.failing.toLocaleString("en")} failing`), `, with ${count(kinds, "kind")} of error`,
      kinds > commonest.length && `. The ${commonest.length} commonest are:`),
    table(["Count", "State", "Error"], commonest.map((group) =>
      [link("list", { error: group.error }, group.count.toLocaleString("en")), stateOf(group.state), text(group.error)])));
}

export function list(data) {
  const query = Object.fromEntries(place().query), page = Number(query.page) || 0;
  const range = `${data.start + 1} to ${data.start + data.entries.length}`;
  const of = data.total === null ? "" : ` of ${data.total.toLocaleString("en")}`;
  return [section("all" in query ? "All vats" : "Stuck",
    tag("input", { type: "search", placeholder: "Search", "aria-label": "Search", value: query.search, "data-key": "search" }),
    query.error && tag("p", { "data-key": "error" }, "With the error: ", text(query.error)),
    tag("p", { class: "pages", "data-key": "pages" }, data.entries.length ? range + of : "None",
      page > 0 && link("list", { ...query, page: page - 1 }, "Previous"),
      data.more && link("list", { ...query, page: page + 1 }, "Next")),
    table(["Name", "Class", "State", "Why"], data.entries.map((entry) =>
      [link("vat", { id: entry.id }, text(entry.label)), text(entry.kind), stateOf(entry.state), text(entry.why)])))];
}

function effect(own) {
  const when = own.running_since ? `running since ${clock(own.running_since)}` : `due at ${clock(own.due)}`;
  const failures = own.error ? `. ${own.failures} of ${own.retries + 1} attempts failed: ${own.error}` : "";
  return [text(`the effect ${own.name}`), text(when + failures)];
}

export function vat({ vat: own }) {
  const data = (value) => tag("pre", "data", text(JSON.stringify(value, null, 2)));
  const waits = [
    ...(own.methods ?? []).map((method) => [text(method.name), tag("div", "",
      text(`awaits ${method.awaits} at ${method.place}, since ${clock(method.since)}`),
      Object.keys(method.variables ?? {}).length > 0 && data(method.variables))]),
    ...(own.effects ?? []).map(effect),
    ...(own.timers?.count ? [[count(own.timers.count, "timer"), `the next at ${clock(own.timers.next)}`]] : []),
    ...(own.messages ?? []).map((message) => ["a kept message", text(message)]),
  ];
  const state = own.fields ?? own.service;
  return [
    tag("h2", { "data-key": "title" }, text(own.label), tag("small", "", text(own.kind)), tag("small", "", stateOf(own.state))),
    own.why && tag("p", { "data-key": "why" }, text(own.why)),
    waits.length > 0 && section("Waiting", table(["What", "For"], waits)),
    own.error && section("Last error", own.error.at && tag("p", "", clock(own.error.at)),
      tag("pre", "", text(own.error.traceback.join("\n") || own.error.summary))),
    section("State", tag("p", "", `About ${count(own.bytes, "byte")}. For all of it: anabranch dump`), state && data(state)),
    own.skipped?.length > 0 && section("Skipped records", data(own.skipped)),
  ];
}
