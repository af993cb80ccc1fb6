"""Images by address, from a server on loopback that the test starts."""

import gzip
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from endstop.gateway.http import admission
from tests.gateway.prepare.images.parts import FIRST, SECOND, image, said, seeing
from tests.gateway.wire import refusal


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, dict(self.headers)))
        path, _, query = self.path.partition("?")
        if path == "/slow":
            self.server.over.wait()
        status, headers, body = {
            "/a": (200, {}, FIRST),
            "/b": (200, {"Content-Length": len(SECOND)}, SECOND),
            "/to": (302, {"Location": query, "Set-Cookie": "a=b"}, b""),
            "/loop": (307, {"Location": "/loop"}, b""),
            "/zipped": (200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(10**6))),
            "/long": (200, {}, bytes(10**5)),
            "/declared": (200, {"Content-Length": 10**12}, b""),
            "/cut": (200, {"Content-Length": len(FIRST)}, FIRST[:100]),
            "/page": (200, {}, b"<!DOCTYPE html>"),
        }.get(path, (404, {}, b""))
        with suppress(ConnectionError):
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.over = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


def fetching(**options):
    return seeing(allowed_media_domains=("127.0.0.1",), **options)


def test_each_address_is_fetched_once_as_it_is_and_with_no_proxy_or_secret(
    site, monkeypatch, tmp_path
):
    (netrc := tmp_path / "netrc").write_text("default login me password secret")
    monkeypatch.setenv("NETRC", str(netrc))
    monkeypatch.setenv("http_proxy", site.url)  # A proxy is sent the whole address as the path.
    monkeypatch.setenv("no_proxy", "")
    rig, paths = fetching(), ["/a?sign=%2F%7E", "/to?/b", "/a?sign=%2F%7E"]
    request = rig.request(rig.chat(messages=[said(*(image(site.url + path) for path in paths))]))
    assert [each.data for each in request.images] == [FIRST, SECOND, FIRST]
    assert sorted(path for path, _ in site.seen) == ["/a?sign=%2F%7E", "/b", "/to?/b"]
    assert not any(headers.keys() & {"Authorization", "Cookie"} for _, headers in site.seen)


def test_by_default_nothing_is_fetched(site):
    error = refusal(seeing().chat(messages=[said(image(f"{site.url}/a"))]))
    assert error["code"] == "media_not_allowed"
    assert "127.0.0.1, isn't in --allowed-media-domains" in error["message"]
    assert not site.seen


@pytest.mark.parametrize(
    "address",
    [
        "http://localhost:{port}/a",
        "//localhost:{port}/a",
        "http://me:secret@127.0.0.1:{port}/a",
        "http://127.0.0.1@localhost:{port}/a",
        "http://localhost:{port}#@127.0.0.1/a",
        "ftp://127.0.0.1:{port}/a",
        "file://{file}",
    ],
)
def test_no_other_host_or_scheme_is_reached_even_by_a_redirect(site, tmp_path, address):
    (file := tmp_path / "a.png").write_bytes(FIRST)
    rig, address = fetching(), address.format(port=site.server_port, file=file)
    for refused in (address, str(file)):
        error = refusal(rig.chat(messages=[said(image(f"{site.url}/a"), image(refused))]))
        assert (error["code"], error["param"]) == ("media_not_allowed", "messages[0].content[1]")
    assert not site.seen
    error = refusal(rig.chat(messages=[said(image(f"{site.url}/to?{address}"))]))
    assert (error["code"], len(site.seen)) == ("media_not_allowed", 1)
    assert "a redirect's" in error["message"]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/missing", "status 404"),
        ("/loop", "over 5 redirects"),
        ("/zipped", "compressed"),
        ("/long", "--max-body-bytes"),
        ("/declared", "--max-body-bytes"),
        ("/cut", "connection failed"),
        ("/page", "it is HTML"),
        ("/slow", "over 0.1 seconds"),
    ],
)
def test_a_failed_fetch_names_its_cause_but_not_its_address(site, path, cause):
    rig = fetching(max_body_bytes=50_000, client_timeout=0.1 if path == "/slow" else 30)
    error = refusal(rig.chat(messages=[said(image(f"{site.url}{path}?secret"))]))
    assert cause in error["message"]
    assert "secret" not in error["message"]


def test_a_requests_images_share_one_limit_on_bytes(site):
    rig, parts = (
        fetching(max_body_bytes=2 * len(FIRST)),
        [image(f"{site.url}/a?{n}") for n in "abc"],
    )
    assert rig.chat(messages=[said(*parts[:2])]).is_success
    assert "--max-body-bytes" in refusal(rig.chat(messages=[said(*parts)]))["message"]


def test_truncating_a_conversation_fetches_nothing_again(site):
    rig, items = fetching(context=200), []
    for turn in range(6):
        content = [{"type": "input_image", "image_url": f"{site.url}/a?{turn}"}]
        items += [{"role": "assistant", "content": "Next."}, {"role": "user", "content": content}]
    request = rig.request(rig.post("/v1/responses", input=items, truncation="auto"))
    assert 0 < len(request.images) < len(site.seen) == 6


def test_fetched_images_count_with_the_bodies_in_memory_until_their_request_ends(site, monkeypatch):
    monkeypatch.setattr(admission, "BODIES_IN_MEMORY", 0.5)
    rig, parts = fetching(max_body_bytes=3 * len(FIRST)), [image(f"{site.url}/a?{n}") for n in "ab"]
    assert "too many large" in refusal(rig.chat(messages=[said(*parts)]), 429)["message"]
    assert rig.chat(messages=[said(parts[0])]).is_success
