"""What a POST to a web-key promises, against small servers on loopback that misbehave."""

import contextlib
import gzip
import http.server
import logging
import os
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import eventually

import anabranch as ab
from anabranch.web.protocol import transport
from anabranch.web.server.tls import own_context

KEY = "ab" * 20
pytestmark = pytest.mark.filterwarnings("error::urllib3.exceptions.HTTPWarning")


def reply(body=b"{}", status=200, **headers):
    def respond(request):
        request.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            request.send_header(name.replace("_", "-"), value)
        request.end_headers()
        request.wfile.write(body)

    return respond


def hang_up(request):
    request.close_connection = True


def reply_and_hang_up(request):
    reply()(request)
    hang_up(request)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.ports.append(self.client_address[1])
        (self.server.script.pop(0) if self.server.script else reply())(self)

    def log_message(self, *details):
        pass


class Scripted(http.server.ThreadingHTTPServer):
    """Answers as its `script` says, and notes the client's port for each request."""

    request_queue_size = 32

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script, self.ports, self.closed, self.context = [], [], 0, None
        self.webkey = f"http://127.0.0.1:{self.server_port}/#{KEY}"

    def use_tls(self):
        self.context, pin = own_context(b"one")
        self.webkey = f"https://127.0.0.1:{self.server_port}/#{KEY}:{pin}"

    def get_request(self):
        accepted, address = super().get_request()
        if self.context:
            accepted = self.context.wrap_socket(accepted, server_side=True)
        return accepted, address

    def shutdown_request(self, request):
        super().shutdown_request(request)
        self.closed += 1

    def handle_error(self, request, address):
        pass


@pytest.fixture(params=["http", "https"])
def server(request):
    with Scripted() as server:
        if request.param == "https":
            server.use_tls()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def post(server, seconds=30):
    return transport.post(server.webkey, "calls", "{}", seconds)


def test_a_connection_is_kept(server):
    assert [post(server) for _ in range(3)] == ["{}"] * 3
    assert len(set(server.ports)) == 1


def test_only_a_kept_connection_that_fails_is_tried_again(server):
    server.script = [hang_up]
    with pytest.raises(ab.UnavailableError, match="did not answer: RemoteDisconnected"):
        post(server)
    server.script = [reply(), hang_up]
    assert post(server) == post(server) == "{}"
    assert len(server.ports) == 4 and len(set(server.ports)) == 3


def test_a_timeout_is_not_tried_again(server):
    over = threading.Event()
    server.script = [reply(), lambda request: over.wait(30)]
    post(server)
    with pytest.raises(ab.UnavailableError, match="did not answer: TimeoutError"):
        post(server, 0.2)
    over.set()
    assert len(server.ports) == 2


@pytest.mark.parametrize("server", ["https"], indirect=True)
@pytest.mark.parametrize("idle", [True, False], ids=["while idle", "during a request"])
def test_the_pin_is_checked_again_after_a_connection_is_lost(server, idle):
    server.script = [reply_and_hang_up] if idle else [reply(), hang_up]
    post(server)
    eventually(lambda: server.closed == idle)
    server.context, _ = own_context(b"another")
    for _ in range(2):
        with pytest.raises(transport.WrongServerError, match="fingerprint"):
            post(server)
    assert len(set(server.ports)) == 1


def test_no_redirect_is_followed_and_no_proxy_used(server, monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "")
    paths = []
    server.script = [reply(status=307, Location="/moved"), reply(status=503, Retry_After=0)]
    server.script.append(lambda request: paths.append(request.path) or reply()(request))
    for status in (307, 503):
        with pytest.raises(ab.UnavailableError, match=f"answered {status}"):
            post(server)
    assert post(server) == "{}" and paths == ["/calls"]


def test_an_answer_is_bounded(server, monkeypatch):
    monkeypatch.setattr(transport, "MAX_ANSWER", 500)
    server.script = [reply(b"x" * 5000), reply(gzip.compress(b"x" * 5000), Content_Encoding="gzip")]
    assert post(server) == "x" * 1000
    with pytest.raises(ab.UnavailableError, match="not as anabranch does"):
        post(server)
    assert len(set(server.ports)) == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_has_connections_of_its_own(server):
    post(server)
    if (child := os.fork()) == 0:
        with contextlib.suppress(BaseException):
            post(server)
        os._exit(0)
    os.waitpid(child, 0)
    post(server)
    before, forked, after = server.ports
    assert before == after != forked


def test_many_requests_at_once_log_no_warning(server, caplog):
    together = threading.Barrier(12, timeout=30)
    server.script = [lambda request: (together.wait(), reply()(request))] * 12
    with ThreadPoolExecutor(12) as threads:
        assert set(threads.map(post, [server] * 12)) == {"{}"}
    assert not caplog.text


def test_no_log_line_or_error_shows_the_key(server, caplog):
    caplog.set_level(logging.DEBUG)
    server.script = [reply(), hang_up, hang_up]
    post(server)
    with pytest.raises(ab.UnavailableError) as raised:
        post(server)
    shown, error = caplog.text, raised.value
    while error:
        shown += "".join(traceback.format_exception(error)) + repr(error)
        error = error.__context__
    assert KEY not in shown


def test_urllib3_is_imported_at_the_first_request():
    source = f"""if True:
        import sys, anabranch as ab, anabranch.web.client.calling
        ab.connect("http://127.0.0.1:1/#{KEY}")
        assert "urllib3" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", source], check=True)
