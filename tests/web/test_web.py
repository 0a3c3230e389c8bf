"""Web-keys over real sockets: the wire, its limits, TLS, and calls between clusters."""

import asyncio
import datetime
import http.client
import json
import logging
import pickle
import re
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import fastapi
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from servers import NO_ROUTE_OUT, eventually, need_namespaces
from vat_classes import Counter

import anabranch as ab
from anabranch import operations as ops
from anabranch import sources, web
from anabranch.examples.key_value import Visits
from anabranch.shipping.module_sources import packed_modules
from anabranch.web.client import calling
from anabranch.web.protocol import wire
from anabranch.web.server.serving import uvicorn_for


class Refused(Exception):
    pass


class Desk:
    def __init__(self):
        self.notes, self.kept = [], None

    def note(self, *args, **kwargs):
        self.notes.append([*args, *kwargs.items()])
        return len(self.notes)

    def all(self):
        return self.notes

    def echo(self, value):
        return value

    def odd(self):
        return {1: {2.5}, "at": datetime.date(2026, 1, 2), "lock": None}

    def fail(self, how):
        raise {"own": Refused("no"), "plain": ValueError("bad")}[how]

    def unsendable(self):
        return {(1, 2): 3}

    def drawer(self):
        self.kept = self.kept or Desk()
        return ab.export(self.kept)

    def keep(self, value):
        self.kept = value

    def tell(self, other, *args):
        return (other or self.kept).note(*args)

    def ask(self, other, method, *args):
        return getattr(other, method)(*args)

    def in_drawer(self, other):
        return other.drawer().note("piped")

    def me(self, payload=None):
        return ab.export(self)

    def later(self):
        answer, self.kept = ab.promise()
        return answer

    def now(self, value):
        self.kept.resolve(value)

    def _secret(self):
        self.notes.append("secret")


def post(url, method="", body=None, headers=(), raw=None):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=30)
    path = parts.path + (f"call/{method}" if method else "")
    data = json.dumps(body or {}).encode() if raw is None else raw
    try:
        authority = {"Authorization": f"Bearer {parts.fragment}"} if parts.fragment else {}
        connection.request("POST", path, data, authority | dict(headers))
        response = connection.getresponse()
        return response.status, json.loads(response.read())
    finally:
        connection.close()


def call(url, method, *args, **headers):
    status, answer = post(url, method, {"args": args}, headers)
    assert status == 200, answer
    return answer["result"]


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.glob("store.sqlite*"))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with (
        ab.Cluster(tmp_path_factory.mktemp("web"), hosts=1) as cluster,
        ab.serve(cluster) as server,
    ):
        yield cluster, server


@pytest.fixture
def desk(served):
    return served[0].spawn(Desk)


@pytest.fixture
def url(served, desk):
    return served[1].webkey(desk)


keys = st.sampled_from(["@", "@@", "@bytes", "@@bytes", "@id", "a"])
plain = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
values = st.recursive(plain, lambda inner: st.lists(inner) | st.dictionaries(keys, inner))


@pytest.mark.slow
@given(values)
def test_data_is_never_taken_for_a_reference(value):
    assert wire.decode(wire.parse(wire.dump(wire.encode(value, None))), pytest.fail) == value


def test_calls_results_and_errors(url):
    assert post(url, "note", {"args": [1], "kwargs": {"a": "é"}}) == (200, {"result": 1})
    assert post(url, "all", raw=b"") == (200, {"result": [[1, ["a", "é"]]]})
    assert call(url, "odd") == {"1": [2.5], "at": "2026-01-02", "lock": None}
    assert post(url, "fail", {"args": ["own"]}) == (
        422,
        {"error": {"type": "Refused", "message": "no"}},
    )
    status, answer = post(url, "unsendable")
    assert status == 500 and "The call has run" in answer["error"]["message"]
    drawer = call(url, "drawer")
    assert drawer == call(url, "drawer") and call(drawer["@"], "note") == 1
    assert call(url, "tell", drawer) == 2


def test_the_python_client_has_a_vats_promises(url):
    far = ab.connect(url)
    assert ab.wait(ab.gather(far.note(n) for n in range(1200))) == list(range(1, 1201))
    assert ab.wait(far.echo({"@": b"\0"})) == {"@": b"\0"}
    assert ab.wait(ab.when(far.drawer().note(), str)) == "1"
    assert [ab.wait(ab.once(7, far).note()) for _ in range(2)] == [1201, 1201]
    slow = far.later()
    with pytest.raises(ab.TimedOutError):
        ab.wait(slow, 0.1)
    far.now(3)

    async def waiting():
        return await slow

    assert asyncio.run(waiting()) == 3
    with pytest.raises(ValueError, match="bad"):
        ab.wait(far.fail("plain"))
    with pytest.raises(ab.RemoteError, match="Refused: no"):
        ab.wait(far.fail("own"))
    with pytest.raises(ab.MessageTooLargeError):
        far.echo("x" * wire.MAX_BODY)
    with pytest.raises(ab.UsageError, match="JSON cannot carry"):
        far.echo(object())
    assert urlsplit(url).fragment.encode() not in repr(far).encode() + pickle.dumps(far)


BAD = {
    "broken JSON": (400, "note", b'{"args": [1'),
    "not UTF-8": (400, "note", b'{"args": ["\xff"]}'),
    "another shape": (400, "note", b'{"arg": [1]}'),
    "NaN": (400, "note", b'{"args": [NaN]}'),
    "a long number": (400, "note", b'{"args": [%b]}' % (b"9" * 5000)),
    "nested": (400, "note", b'{"args": %b}' % (b"[" * 70 + b"]" * 70)),
    "nested without end": (400, "note", b"[" * 500_000),
    "not a web-key": (400, "note", b'{"args": [{"@": "file:///etc/passwd"}]}'),
    "a pickle": (400, "note", pickle.dumps({"args": []})),
    "large": (413, "note", b" " * (wire.MAX_BODY + 1)),
    "private": (403, "_secret", b""),
    "special": (403, "__init__", b""),
    "dotted": (400, "notes.clear", b""),
    "an attribute": (403, "notes", b""),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_request_is_refused_and_changes_nothing(url, desk, case):
    status, answer = post(url, BAD[case][1], raw=BAD[case][2])
    assert status == BAD[case][0] and answer["error"].keys() == {"type", "message"}
    assert "Traceback" not in str(answer) and ab.wait(desk.all()) == []


def test_unknown_and_revoked_keys_get_the_same_answers(served, desk):
    cluster, server = served
    outer, revoker = ab.wait(cluster.revocable(desk))
    gated = server.webkey(ab.wait(cluster.revocable(outer, only=["note", "drawer"]))[0])
    withdrawn, destroyed = server.webkey(desk), server.webkey(gone := cluster.spawn(Desk))
    derived = [call(url, "drawer")["@"] for url in (gated, withdrawn)]
    assert post(gated, "all")[0] == 403
    for url in (gated, withdrawn):
        call(url, "note", **{"Idempotency-Key": "k"})
    ab.wait(ab.gather([revoker.revoke(), ab.destroy(gone)]))
    assert server.revoke(withdrawn) and not server.revoke(withdrawn)
    stranger = {"@": f"http://127.0.0.1:1/#{'0' * 40}"}
    channel = {"channel": "c", "lasting": True, "taken": [], "wait": 5}

    def answers(url):
        return [
            post(url, "note"),
            post(url, "note", headers={"Idempotency-Key": "k"}),
            post(url, "all"),
            post(url, "_secret"),
            post(url, "note", raw=b"{"),
            post(url, "note", {"args": [stranger]}),
            *(
                post(url.replace("#", "calls#"), "", channel | {"first": first, "calls": calls})
                for first, calls in [(1, []), (5, []), (1, [{"id": "a", "method": "_a"}])]
            ),
        ]

    unknown = answers(f"{server.url}#{'0' * 40}")
    assert [status for status, _ in unknown] == [401, 401, 401, 403, 400, 401, 401, 401, 401]
    for url in (gated, withdrawn, destroyed, *derived):
        assert answers(url) == unknown
        with pytest.raises(ab.RevokedError):
            ab.wait(ab.connect(url).note())
    assert len(ab.wait(desk.all())) == 2


def test_a_key_that_was_an_argument_ends_with_the_key(served, desk, url):
    lent = served[1].webkey(served[0].spawn(Desk))
    call(url, "keep", {"@": lent})
    copy = call(url, "echo", {"@": lent})["@"]
    assert [ab.wait(desk.tell(None)), call(copy, "note")] == [1, 2]
    served[1].revoke(lent)
    assert post(copy, "note")[0] == 401
    with pytest.raises(ab.RevokedError):
        ab.wait(desk.tell(None))


def test_a_narrowed_web_key_stays_narrow(served, url):
    narrow, _ = ab.wait(served[0].revocable(ab.connect(url), only=["me"]))
    with pytest.raises(ab.UnknownMethodError):
        ab.wait(narrow.me().note())


def test_an_idempotency_key_gives_the_first_answer(served, desk, url):
    once = {"Idempotency-Key": "order 1"}
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: call(url, "note", 1, **once), range(16))) == {1}
    for other in (2, 1.0, True):
        status, answer = post(url, "note", {"args": [other]}, once)
        assert status == 422 and "another call" in answer["error"]["message"]
    assert call(served[1].webkey(desk), "note", 1, **once) == 2


def test_a_rate_above_the_limit_is_refused(served, desk):
    with ab.serve(served[0], rate=0.01) as server:
        url = server.webkey(desk)
        assert [post(url, "note")[0] for _ in range(3)] == [200, 429, 429]
    assert len(ab.wait(desk.all())) == 1


def test_a_webhook_calls_its_one_method(served, desk):
    server = served[1]
    hook = server.webhook(desk, "note", once="X-Delivery")
    for kind, body in [
        ("application/json", b'{"@": "x"}'),
        ("application/x-www-form-urlencoded", b"a=1+2&b=%C3%A9&b="),
        ("text/plain", b"hi"),
    ] * 2:
        assert post(hook, raw=body, headers={"Content-Type": kind, "X-Delivery": kind})[0] == 200
    assert ab.wait(desk.all()) == [[{"@": "x"}], [{"a": "1 2", "b": ["é", ""]}], ["hi"]]
    assert post(hook.replace("hook/", "#"), "all")[0] == 401
    post(server.webhook(desk, "note", raw=True), raw=b"\xff", headers={"Signature": "s"})
    body, headers = ab.wait(desk.all())[-1]
    assert (body, headers["signature"]) == (b"\xff", "s")
    assert post(server.webhook(desk, "me")) == (200, {"result": {"@": None}})
    assert server.revoke(hook) and post(hook)[0] == 401


def test_programs_jobs_and_makers_have_web_keys(served):
    cluster, server = served
    visits = server.webkey(ab.compile(Visits).deploy(cluster))
    assert [call(visits, "count_visit", 7), call(visits, "visits_of", 7)] == [None, 1]
    flow = ab.Workflow("sums")
    sums = flow.node(ops.KeyedReduce(len, str.__add__, str), name="sums")
    flow.source(sources.items(["a", "b"])) >> sums
    (job := flow.deploy(cluster)).wait()
    assert call(server.webkey(job.state("sums")), "get", 1) == "ab"
    team = server.webkey(ab.wait(cluster.maker.subcluster(classes=[Desk]))[0])
    assert call(call(team, "spawn", "Desk")["@"], "note") == 1
    for maker in (team, server.webkey(cluster.maker)):
        assert post(maker, "spawn", {"args": ["FarFile", "/tmp/x"]})[0] == 422


@pytest.mark.slow
def test_keys_outlast_restarts_and_moves_and_are_never_stored_or_logged(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    with ab.Cluster(tmp_path, hosts=2) as cluster, ab.serve(cluster) as server:
        desk = cluster.spawn(Desk, name="desk", host="host-1")
        url, hook = server.webkey(desk, name="ann"), server.webhook(desk, "note")
        once = {"Idempotency-Key": "k"}
        drawer = call(url, "drawer", **once)["@"]
        assert ab.wait(ab.connect(url).drawer()) == ab.connect(drawer) and post(hook)[0] == 200
        foreign = f"http://127.0.0.1:1/#{'ab' * 20}"
        ab.wait(cluster.spawn(Desk).keep(ab.connect(foreign)))
        seen = stored(tmp_path) + f"{caplog.text} {server!r} {cluster.status()}".encode()
    for key in (url[-40:], hook[-40:], drawer[-40:], foreign[-40:]):
        assert key.encode() not in seen and bytes.fromhex(key) not in seen
    with ab.Cluster(tmp_path, hosts=1) as cluster, ab.serve(cluster) as server:
        assert server.webkey(desk, name="ann") == url != server.webkey(desk)
        assert call(url, "drawer", **once)["@"] == drawer and call(drawer, "note") == 1


def test_the_name_of_a_key_is_a_string(served, desk):
    with pytest.raises(ab.UsageError, match="name is a string"):
        served[1].webkey(desk, name=desk)


@pytest.mark.slow
def test_under_another_secret_a_vat_sleeps_and_loses_nothing(tmp_path, url, monkeypatch):
    with ab.Cluster(tmp_path, hosts=1) as cluster:
        ab.wait((holder := cluster.spawn(Desk)).keep(ab.connect(url)))
    with monkeypatch.context() as changed:
        changed.setenv("ANABRANCH_SECRET", "x" * 32)
        with ab.Cluster(tmp_path, hosts=1), pytest.raises(ab.StuckError, match="another secret"):
            ab.wait(holder.tell(None, "kept"))
    with ab.Cluster(tmp_path, hosts=1):
        eventually(lambda: call(url, "all") == [["kept"]])


def test_streams_run_beside_a_server(served):
    with ab.engines.Local(workers=1) as engine:
        assert ab.stream([1]).with_engine(engine).map(str).to_list() == ["1"]
    assert packed_modules()


def test_mounted_in_fastapi(served, desk, caplog):
    listener, api = socket.create_server(("127.0.0.1", 0)), fastapi.FastAPI()
    app = web.App(served[0], f"http://127.0.0.1:{listener.getsockname()[1]}/v1/objects")
    api.mount("/v1/objects", app)
    server = uvicorn_for(api)
    (thread := threading.Thread(target=server.run, args=([listener],))).start()
    try:
        assert ab.wait(ab.connect(app.webkey(desk)).drawer().note()) == 1
        assert call(app.webkey(desk), "note") == 1
        assert post(app.webhook(desk, "note")) == (200, {"result": 2})
    finally:
        server.should_exit = True
        thread.join()


def curl(url, *options):
    base, _, fragment = url.partition("#")
    key, _, pin = fragment.partition(":")
    command = [
        "curl",
        "-sS",
        "--noproxy",
        "*",
        f"{base}call/note",
        "-d",
        "",
        "--oauth2-bearer",
        key,
    ]
    pinned = ["-k", "--pinnedpubkey", pin] if pin else []
    return subprocess.run([*command, *pinned, *options], capture_output=True, check=False).stdout


@pytest.mark.slow
def test_its_own_certificate_is_checked_by_the_fingerprint(tmp_path):
    with ab.Cluster(tmp_path / "a", hosts=0) as cluster:
        with ab.serve(cluster, tls=True) as server:
            url, port = server.webkey(cluster.spawn(Desk)), server.port
        with ab.serve(cluster, tls=True):
            assert ab.wait(ab.connect(url).note()) == 1 and json.loads(curl(url)) == {"result": 2}
            with pytest.raises(ab.UnavailableError, match="not trusted"):
                ab.wait(ab.connect(url.rpartition(":")[0]).note())
    with ab.Cluster(tmp_path / "b", hosts=0) as other, ab.serve(other, tls=True, port=port):
        with pytest.raises(ab.UnavailableError, match="fingerprint"):
            ab.wait(ab.connect(url).note())
        assert curl(url) == b""
    with pytest.raises(ab.UsageError, match="in the clear"):
        ab.connect(f"http://example.invalid/#{'0' * 40}")


@pytest.mark.slow
def test_beyond_loopback_it_speaks_tls(scripts):
    need_namespaces()
    (scripts.folder / "far.py").write_text(
        "import anabranch as ab, collections\n"
        "with ab.Cluster('s', hosts=0) as c, ab.serve(c, host='0.0.0.0') as s:\n"
        "    url = s.webkey(c.spawn(collections.Counter, 'aab'))\n"
        "    url = url.replace(s.url, f'https://127.0.0.1:{s.port}/')\n"
        "    print(s.url[:5], ab.wait(ab.connect(url).total()))"
    )
    command = [*NO_ROUTE_OUT, sys.executable, "far.py"]
    assert subprocess.check_output(command, cwd=scripts.folder) == b"https 3\n"


@pytest.mark.slow
def test_with_the_users_certificate(served, desk, tmp_path, monkeypatch):
    files = {"certificate": tmp_path / "cert.pem", "private_key": tmp_path / "key.pem"}
    with pytest.raises(ab.UsageError, match="cert.pem"):
        ab.serve(served[0], **files)
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    paths = ["-out", files["certificate"], "-keyout", files["private_key"]]
    subprocess.run(["openssl", *options.split(), *paths], check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(files["certificate"]))
    with ab.serve(served[0], **files) as server:
        url = server.webkey(desk)
        assert re.fullmatch(r"https://127.0.0.1:\d+/#\w{40}", url)
        assert ab.wait(ab.connect(url).note()) == 1


def test_a_server_that_is_not_there_is_an_error(monkeypatch):
    monkeypatch.setattr(calling, "RETRY_SECONDS", 0.2)
    with socket.socket() as unused, pytest.raises(ab.UnavailableError, match="cannot be reached"):
        unused.bind(("127.0.0.1", 0))
        ab.wait(ab.connect(f"http://127.0.0.1:{unused.getsockname()[1]}/#{'0' * 40}").note())


@pytest.mark.slow
def test_clusters_follow_only_the_keys_that_they_may(tmp_path, served, desk, url):
    with ab.Cluster(tmp_path, hosts=1) as cluster:
        mine = cluster.spawn(Desk)
        assert ab.wait(mine.in_drawer(ab.connect(url))) == 1
        with pytest.raises(ab.UsageError, match="once this one is served"):
            ab.wait(mine.ask(ab.connect(url), "tell", mine))
        with ab.serve(cluster, allow=[url]) as server:
            with pytest.raises(PermissionError, match="allow="):
                ab.wait(mine.ask(ab.connect(url), "tell", mine))
            assert post(url, "tell", {"args": [{"@": server.webkey(mine)}]})[0] == 403
            call(server.webkey(mine), "keep", {"@": url})
            assert ab.wait(mine.tell(None)) == 1
        with ab.serve(cluster) as server, ab.serve(served[0], allow=["http://127.0.0.1:*"]) as open:
            with pytest.raises(PermissionError, match="allow="):
                ab.wait(mine.tell(None))
            there = ab.connect(open.webkey(desk))
            assert ab.wait(mine.ask(there, "tell", mine, "back")) == 1
            assert ab.wait(mine.ask(there, "echo", mine)) == mine
        assert ab.wait(mine.all()) == [["back"]]


@pytest.mark.slow
def test_a_supercluster_spans_two_clusters(tmp_path, served):
    west, _ = ab.wait(served[0].maker.subcluster(classes=[Desk]))
    with ab.Cluster(tmp_path, hosts=2) as cluster:
        makers = {"east": cluster.maker, "west": ab.connect(served[1].webkey(west))}
        both, revoker = ab.wait(cluster.maker.supercluster(makers))
        hosts = ab.wait(both.hosts())
        assert hosts == ["east/host-0", "east/host-1", "west/host-0"]
        part, _ = ab.wait(both.subcluster(["west/host-0"]))
        desks = [ab.wait(both.spawn(Desk, name=host, host=host)) for host in hosts]
        desks.append(ab.wait(part.spawn(Desk)))
        assert ["web-key" in repr(desk) for desk in desks] == [False, False, True, True]
        assert ab.wait(both.find("west/host-0")) == desks[2] and ab.wait(desks[3].note()) == 1
        ab.wait(revoker.revoke(vats=True))
        for ref in (both, part, *desks):
            with pytest.raises(ab.NoSuchVatError):
                ab.wait(ref.hosts())
        assert ab.wait(west.spawn(Desk).note()) == 1


@pytest.mark.slow
def test_a_restored_store_is_told_and_never_takes_an_old_answer(tmp_path, url):
    store, far = tmp_path / "store", ab.connect(url)
    with ab.Cluster(store, hosts=0) as cluster:
        mine = cluster.spawn(Desk)
        assert ab.wait(mine.tell(far, 1)) == 1
        ab.backup(store, tmp_path / "copy")
        assert ab.wait(mine.tell(far, 2)) == 2
    shutil.rmtree(store)
    (tmp_path / "copy").rename(store)
    with ab.Cluster(store, hosts=0):
        with pytest.raises(ab.StoreError, match="out of step"):
            ab.wait(mine.tell(far, 3))
        assert ab.wait(mine.tell(far, 4)) == 3


BOOKS = """
    import sys
    import anabranch as ab

    class Books:
        def __init__(self):
            self.balance, self.sent, self.confirmed, self.received = 0, 0, [], ab.List()

        def trade(self, partner, count):
            self.partner, self.count = partner, count
            self._pay()

        def _pay(self):
            for _ in range(min(5, self.count - self.sent)):
                self.sent += 1
                self.balance -= self.sent
                ab.when(self.partner.credit(self.sent), self.confirmed.append)
            if self.sent < self.count:
                ab.after(0.02, self._pay)

        def credit(self, amount):
            self.balance += amount
            self.received.append(amount)
            return amount

        def state(self):
            return self.balance, self.confirmed, list(self.received)

    with ab.Cluster(sys.argv[1], hosts=2) as cluster:
        with ab.serve(cluster, allow=["http://127.0.0.1:*"]) as server:
            books = cluster.spawn(Books, name="books", host="host-1")
            print(server.webkey(books, name="books"), flush=True)
            cluster.run()
"""


@pytest.mark.slow
def test_two_clusters_keep_their_books_while_each_is_killed(scripts):
    def start(name):
        process = scripts.start(BOOKS, name, stderr=None)
        return process, ab.connect(process.stdout.readline())

    (running := {"a": start("a")})["b"] = start("b")
    a, b = (far for _, far in running.values())
    ab.wait(ab.gather([a.trade(b, 900), b.trade(a, 600)]))
    for name in "abab":
        seen = len(ab.wait(a.state())[2])
        eventually(lambda seen=seen: len(ab.wait(a.state())[2]) >= min(seen + 30, 600))
        process, far = running[name]
        for victim in (*psutil.Process(process.pid).children(), process):
            victim.kill()
        process.wait()
        running[name] = start(name)
        assert running[name][1] == far
    eventually(lambda: (len(ab.wait(a.state())[1]), len(ab.wait(b.state())[1])) == (900, 600))
    paid, got = list(range(1, 901)), list(range(1, 601))
    assert ab.wait(a.state()) == [sum(got) - sum(paid), paid, got]
    assert ab.wait(b.state()) == [sum(paid) - sum(got), got, paid]


@pytest.mark.slow
def test_serving_again_keeps_the_address_of_web_keys(tmp_path, caplog):
    with ab.Cluster(tmp_path, hosts=0) as cluster:
        url = ab.serve(cluster).webkey(cluster.spawn(Counter))
        port = ab.serve(cluster).port
        with pytest.raises(ab.StoreInUseError, match="This process"):
            ab.Cluster(tmp_path)
    with ab.Cluster(tmp_path, hosts=0) as cluster:
        assert ab.serve(cluster).port == port != ab.serve(cluster, rate=5).port
        assert ab.wait(ab.connect(url).add(2)) == 2 and not caplog.text
        assert ab.serve(cluster).port == ab.serve(cluster, port=port, rate=9).port == port
    with ab.Cluster(tmp_path, hosts=0) as cluster, socket.create_server(("127.0.0.1", port)):
        assert ab.serve(cluster).port != port and f"Port {port} is taken" in caplog.text


class Stopping:
    def go(self):
        raise ab.Undo("the database is down")

    def approval(self):
        approval, self.approver = ab.promise()
        return approval


@pytest.mark.slow
def test_a_call_on_a_web_key_whose_vat_is_on_hold_raises(tmp_path):
    with ab.Cluster(tmp_path, hosts=0) as cluster, ab.serve(cluster) as server:
        answer = ab.connect(server.webkey(cluster.spawn(Stopping))).go()
        with pytest.raises(ab.StuckError, match="on hold"):
            ab.wait(answer, 60)


@pytest.mark.slow
def test_closing_with_a_remote_call_still_waiting_logs_no_error(tmp_path, caplog):
    with ab.Cluster(tmp_path, hosts=0) as cluster, ab.serve(cluster) as server:
        approval = ab.connect(server.webkey(cluster.spawn(Stopping))).approval()
        ab.when(approval, None, str)
        eventually(lambda: cluster.status().timers > 1 and server._waiting)
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []
