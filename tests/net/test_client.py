import asyncio
import gzip
import socket
import ssl
import subprocess
import time
from contextlib import asynccontextmanager

import pytest
from support.program import needs
from support.server import Reply, Server, json_reply
from support.waiting import PATIENCE

from toh_cli.core.errors import TohError
from toh_cli.net import proxy_for
from toh_cli.net.client import HttpClient

OK = b"HTTP/1.1 200 OK\r\n"
REMOTE = "https://llm.example.com/v1"


@pytest.fixture(autouse=True, params=["direct", "httpx"])
def transport(request, monkeypatch):
    """Every test runs on both. A request with a body and a path goes direct, unless it needs a proxy."""
    if request.param == "direct":
        fetch = HttpClient.fetch
        monkeypatch.setattr(
            HttpClient,
            "fetch",
            lambda self, method, url, **options: fetch(
                self, method, url if url.count("/") > 2 else f"{url}/", content=b"{}", **options
            ),
        )


@asynccontextmanager
async def raw_server(*pieces, hang_up=True, served=None):
    """Answers every connection's first request with these bytes, then sets `served`. It gives its URL."""

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        for piece in pieces:
            writer.write(piece)
            await asyncio.sleep(0.01)
        if served:
            served.set()
        if not hang_up:
            await asyncio.sleep(PATIENCE)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1") as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def idle_after(served):
    await served.wait()
    served.clear()
    for _ in range(2):  # For the server to close its end, and for the client to see what it did.
        await asyncio.sleep(0.005)


async def failure(client, url, **options):
    with pytest.raises(TohError) as raised:
        await client.fetch("POST", url, **options)
    return raised.value


async def test_one_connection_serves_many_requests(server, client):
    server.play(json_reply({}))
    for _ in range(3):
        await client.fetch("POST", server.url)
    assert len({request.port for request in server.received}) == 1


async def test_any_byte_resets_the_idle_limit_and_silence_trips_it(server, client):
    server.play(Reply([b":\n", 0.1] * 15), Reply([b":\n", 30]))
    assert await client.fetch("POST", server.url, timeout=1.2) == b":\n" * 15
    assert (await failure(client, server.url, timeout=0.1)).reason == "TIMEOUT"


async def test_a_redirect_does_not_carry_the_key_on(server, client):
    with Server() as other:
        server.play(Reply([], 307, {"location": other.url}))
        error = await failure(client, server.url, headers={"x-api-key": "secret"})
        assert (error.status, other.received) == (307, [])


@pytest.mark.parametrize(
    "pieces",
    [
        [OK + b"content-length: 5\r\n\r\nhe", b"llo"],
        [OK + b"transfer-encoding: chunked\r\n\r\n2\r\nhe\r", b"\n3\r\nllo\r\n0\r\nx-trailer: 1\r\n\r\n"],
        [b"HTTP/1.0 200 OK\r\n\r\nhe", b"llo"],
        [b"HTTP/1.1 200 OK\ncontent-length: 5\n\nhello"],
        [b"HTTP/1.1 100 Continue\r\n\r\n", OK + b"content-length: 5\r\n\r\nhello"],
        [OK + b"Content-Encoding: gzip\r\n\r\n", gzip.compress(b"hello")],
    ],
    ids=["length", "chunked", "until closed", "bare newlines", "interim", "gzip"],
)
async def test_a_body_arrives_however_it_is_framed_and_a_closed_connection_is_not_reused(client, pieces):
    async with raw_server(*pieces, served=(served := asyncio.Event())) as url:
        for _ in range(2):
            assert await client.fetch("POST", url) == b"hello"
            await idle_after(served)


@pytest.mark.parametrize(
    ("pieces", "reason"),
    [
        ([], "TRANSPORT"),
        ([b"SSH-2.0-OpenSSH\r\n"], "TRANSPORT"),
        ([OK + b"x: " + b"y" * 200_000], "TRANSPORT"),
        ([OK + b"content-length: 9\r\n\r\nhello"], "STREAM_CLOSED"),
        ([OK + b"transfer-encoding: chunked\r\n\r\n5\r\nhello\r\n"], "STREAM_CLOSED"),
        ([OK + b"transfer-encoding: chunked\r\n\r\n", b"nonsense\r\n"], "STREAM_CLOSED"),
        ([OK + b"content-encoding: gzip\r\n\r\nhello"], "STREAM_CLOSED"),
        ([b"HTTP/1.1 503 Busy\r\ncontent-length: 9\r\n\r\ncut"], "SERVER"),
    ],
    ids=range(8),
)
async def test_a_broken_response_is_never_a_success(client, pieces, reason):
    async with raw_server(*pieces) as url:
        assert (await failure(client, url)).reason == reason


async def test_what_a_proxy_says_to_an_idle_connection_is_not_the_next_answer(client):
    answer, goodbye = (
        OK + b"content-length: 2\r\n\r\nok",
        b"HTTP/1.1 408 Timeout\r\ncontent-length: 0\r\n\r\n",
    )
    async with raw_server(
        answer, *[b""] * 5, goodbye, hang_up=False, served=(served := asyncio.Event())
    ) as url:
        for _ in range(2):
            assert await client.fetch("POST", url) == b"ok"
            await idle_after(served)


async def test_a_line_break_cannot_add_a_header(server, client):
    await failure(client, server.url, headers={"x-team": "a\r\nx-added: 1"})
    assert not server.received


async def test_an_unreachable_host_is_named(client):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unused.getsockname()[1]}"
        error = await failure(client, f"http://{host}")
    assert (error.reason, host in error.message) == ("TRANSPORT", True)


@pytest.mark.parametrize(
    ("value", "used"),
    [
        ("socks://127.0.0.1:7890", "socks5://127.0.0.1:7890"),
        ("socks5h://127.0.0.1:7890", "socks5h://127.0.0.1:7890"),
        ("127.0.0.1:3128", "http://127.0.0.1:3128"),
    ],
)
def test_a_proxy_is_understood_as_people_write_it(monkeypatch, value, used):
    monkeypatch.setenv("ALL_PROXY", value)
    assert proxy_for(REMOTE) == ("ALL_PROXY", used)
    assert proxy_for("http://localhost:11434") is None
    assert proxy_for("http://127.0.0.1:8080") is None


@pytest.mark.parametrize(
    "value", ["ftp://me:hunter2@proxy", "http://me:hunter2@proxy:port", "socks4://proxy", "proxy:99999"]
)
def test_an_unusable_proxy_is_reported_by_its_variable(monkeypatch, value):
    monkeypatch.setenv("https_proxy", value)
    with pytest.raises(TohError, match="https_proxy") as raised:
        proxy_for(REMOTE)
    assert "hunter2" not in raised.value.message


async def test_a_request_goes_through_the_proxy(server, client, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", server.url)
    server.play(json_reply({}))
    await client.fetch("POST", "http://llm.invalid/v1")
    assert server.received[0].path == "http://llm.invalid/v1"


@pytest.mark.parametrize("behaviour", [b"", b"HTTP/1.1 400 Bad Request\r\n\r\n"])
async def test_a_socks_proxy_that_misbehaves_is_a_network_error(client, monkeypatch, behaviour):
    async def serve(reader, writer):
        await reader.read(1)
        writer.write(behaviour)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1") as proxy:
        monkeypatch.setenv("ALL_PROXY", f"socks://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        error = await failure(client, "http://llm.invalid")
    assert (error.reason, "ALL_PROXY" in error.message) == ("TRANSPORT", True)


async def test_a_server_that_hangs_up_before_the_handshake_is_a_transport_error(client, monkeypatch):
    def slow_context():
        time.sleep(0.05)
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    monkeypatch.setattr("toh_cli.net.direct.tls_context", slow_context)
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1") as server:
        error = await failure(client, f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}")
    assert (error.reason, "no answer" in error.message) == ("TRANSPORT", False)


@needs("openssl")
async def test_a_private_certificate_is_refused_until_the_user_trusts_it(tmp_path, monkeypatch):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -days 1"
    where = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*make.split(), *where], check=True, capture_output=True)  # noqa: ASYNC221
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server = Server()
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.play(json_reply("ok"))
    url = server.url.replace("http:", "https:")
    with server:
        async with HttpClient() as client:
            assert "SSL_CERT_FILE" in (await failure(client, url)).failure.hint
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        async with HttpClient() as client:
            assert await client.fetch("POST", url) == b'"ok"'
