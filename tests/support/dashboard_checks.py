"""What a browser sees of one program, in turn running, frozen and killed."""

import contextlib
import re
import shutil
import signal
import subprocess
import sys
import types

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import eventually

MARKUP, HEBREW = "<img src=x onerror=alert(1)>", "\u202e\u05e9\u05dc\u05d5\u05dd 12"
PROGRAM = """
import logging, os, sys, time
import anabranch as ab
from anabranch import engines, operations as ops, sinks, sources, strategies as s
from failing_shop import Order, Stock, add_up

MARKUP, HEBREW = sys.argv[1:]
logging.disable()

class Endless(ab.PolledSource):
    def poll(self, partition, position):
        hot = HEBREW if os.path.exists("shift") else MARKUP
        return [hot if n % 10 else str(n) for n in range(20)], 0

def slow(record):
    time.sleep(0.001)
    return record

flow = ab.Workflow("clicks")
events = flow.source(Endless(), name="events")
count = flow.node(ops.KeyedReduce(str, lambda n, x: n + 1, int), name=MARKUP, strategy=s.Keyed(4))
events >> flow.node(ops.Map(slow), name="look up") >> count >> (out := flow.sink(sinks.discard()))

wide = ab.Workflow("wide")
nodes = [wide.source(sources.items([1]))]
for n in range(1, 15):
    nodes.append(wide.node(ops.Filter(lambda x: False), name=f"step {n}"))
    for before in {n // 2, max(n - 4, 0)}:
        nodes[before] >> nodes[n]

open("down", "w").close()
open("numbers.txt", "w").write("1\\nx\\n")
with ab.Cluster("state", hosts=2) as cluster:
    flow.deploy(cluster), wide.deploy(cluster), ab.compile(Stock).deploy(cluster)
    lines = ab.read_text("numbers.txt", follow=True)
    lines = lines.with_engine(engines.Live(cluster=cluster, name="sums"))
    lines.stateful_map(len, add_up, initial=int, name="total").start(sinks.discard())
    for n in range(120):
        cluster.spawn(Order, 5 * n, name=f"order {n}").begin()
    order = cluster.spawn(Order, 3, name=MARKUP)
    print(ab.dashboard(cluster).url, ab.serve(cluster).webkey(order), flush=True)
    cluster.run()
"""
CROSSES_A_CARD = """graph => [...graph.querySelectorAll("path")].some((path) => {
  const cards = [...graph.querySelectorAll(".node")];
  for (let at = 0; at < path.getTotalLength(); at += 2) {
    const { x, y } = path.getPointAtLength(at);
    if (cards.some((card) => x > card.offsetLeft + 2 && x < card.offsetLeft + card.offsetWidth - 2
      && y > card.offsetTop && y < card.offsetTop + card.offsetHeight)) return true;
  }
})"""
LOWEST_CONTRAST = """() => {
  const light = (color) => color.match(/[\\d.]+/g).slice(0, 3).map((n) => n / 255)
    .map((n) => (n <= 0.04045 ? n / 12.92 : ((n + 0.055) / 1.055) ** 2.4))
    .reduce((sum, n, at) => sum + n * [0.2126, 0.7152, 0.0722][at], 0.05);
  const behind = (element) => {
    const color = getComputedStyle(element).backgroundColor;
    return color === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : color;
  };
  const texts = [...document.querySelectorAll("main *")].filter((x) => x.textContent);
  const ratios = texts.map((x) => light(getComputedStyle(x).color) / light(behind(x)));
  return Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)));
}"""
expect.set_options(timeout=60_000)


@contextlib.contextmanager
def started(folder, *words):
    command = [sys.executable, *words]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("dashboard")).joinpath("main.py").write_text(PROGRAM)
    with started(folder, "main.py", MARKUP, HEBREW) as process:
        own, key = process.stdout.readline().split()
        with started(folder, "-m", "anabranch", "dashboard", "state") as command:
            outside = command.stdout.readline().strip()
            yield types.SimpleNamespace(
                folder=folder, process=process, own=own, outside=outside, key=key
            )


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    context, errors = browser.new_context(viewport={"width": 1000, "height": 500}), []

    def visit(address):
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.goto(address)
        return page

    yield visit
    context.close()
    assert not errors


def card(page, name):
    return page.locator(".node").filter(has=page.get_by_text(name, exact=True)).first


def test_jobs_show_rates_lag_and_the_step_at_fault(program, visit):
    page = visit(program.own)
    expect(page.locator("#state")).to_have_text("Running")
    expect(card(page, "look up")).to_contain_text("slowest step")
    expect(card(page, "events")).to_contain_text(re.compile(r"a second.*behind its input"))
    expect(card(page, "total")).to_contain_text("paused the job")
    expect(card(page, MARKUP).locator(".hot")).to_have_count(1)
    assert page.locator("img").count() == 0
    assert not re.search("WorkerVat|ReaderVat|Office|Controller", page.inner_text("main"))


def test_hot_keys_are_those_of_recent_traffic(program, visit):
    page = visit(program.own)
    expect(hottest := page.locator('[data-key="job clicks"] .key').first).to_contain_text(MARKUP)
    (program.folder / "shift").touch()
    expect(hottest).to_contain_text(re.compile(r"^[89]\d% .*\u05e9"))


def test_links_avoid_cards_and_text_has_contrast(program, visit):
    graph = (page := visit(program.own)).locator('[data-key="graph wide"]')
    expect(graph.locator(".node")).to_have_count(15)
    assert graph.locator("path").count() > 20 and not graph.evaluate(CROSSES_A_CARD)
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5


def test_a_refresh_keeps_scroll_and_focus(program, visit):
    graph = (page := visit(program.own)).locator('[data-key="graph wide"]')
    graph.evaluate("graph => { graph.focus(); graph.scrollLeft = 100; }")
    before = card(page, "events").inner_text()
    eventually(lambda: card(page, "events").inner_text() != before)
    assert graph.evaluate("g => [g.scrollLeft, g === document.activeElement]") == [100, True]
    assert page.evaluate("scrollY") > 0


def test_what_is_stuck_is_counted_grouped_paged_and_searched(program, visit):
    page = visit(program.outside)
    expect(page.locator("nav")).to_contain_text("Stuck (121)")
    page.get_by_role("link", name="120", exact=True).click()
    expect(page.locator(".pages")).to_contain_text("1 to 50 of 120")
    page.get_by_text("Next").click()
    expect(page.locator(".pages")).to_contain_text("51 to 100 of 120")
    page.get_by_label("Search").press_sequentially("order 119", delay=50)
    expect(page.locator(".pages")).to_have_text("1 to 1 of 1")
    page.get_by_role("link", name="order 119").click()
    expect(page.locator("main")).to_contain_text("attempts failed: ConnectionError")
    expect(page.locator('[data-key="State"]')).to_contain_text('"number": 595')


def test_it_needs_its_key(program, visit):
    page = visit(program.own[:-1])
    expect(page.get_by_role("alert")).to_contain_text("needs the whole address")
    assert "clicks" not in page.content()


def test_a_web_key_explains_itself(program, visit):
    page = visit(program.key)
    expect(page.locator("h1")).to_have_text("This address is a web-key")
    assert program.key.partition("#")[2] not in page.content()


def test_a_frozen_or_killed_program_is_not_shown_as_running(program, visit):
    own, outside = visit(program.own), visit(program.outside)
    expect(card(own, "events")).to_contain_text("a second")
    own.evaluate("getSelection().selectAllChildren(document.body); scrollTo(0, 1e6)")
    program.process.send_signal(signal.SIGSTOP)
    expect(own.get_by_role("alert")).to_contain_text("Not up to date")
    expect(own.get_by_role("alert")).to_be_in_viewport()
    expect(own.locator("#state")).to_have_text("Unknown")
    expect(outside.locator("#state")).to_have_text("Not answering")
    expect(outside.locator(".rate")).to_have_count(0)
    program.process.kill()
    expect(outside.locator("#state")).to_have_text("Stopped")
    expect(outside.locator('[data-key="job clicks"] h2')).to_contain_text("stopped; it was running")
    assert "no answer" not in outside.inner_text("main")
