"""The same odd exchanges through Wakegate and through nginx. They must end alike, except where a reason is given."""

import http.client
import os
import socket
import socketserver
import subprocess
import threading
import urllib.parse
from pathlib import Path

import pytest

from rig.net import connect, wait_for_port

NGINX = """user root; daemon off; master_process off; pid nginx.pid; events {}
http { access_log off; client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t;
  scgi_temp_path t; server { listen 127.0.0.1:9101;
  location / { proxy_pass http://127.0.0.1:9100; proxy_http_version 1.1; proxy_buffering off; } } }"""

GET = "GET / HTTP/1.1\r\nHost: HOST\r\n\r\n"
POST = "POST / HTTP/1.1\r\nHost: HOST\r\n"
CHUNKED = "Transfer-Encoding: chunked\r\n\r\n"
OK = "HTTP/1.1 200 OK\r\n"
HI = "Content-Length: 2\r\n\r\nhi"

REQUESTS = {
    "HTTP/1.0": "GET / HTTP/1.0\r\nHost: HOST\r\n\r\n",
    "absolute form": "GET https://HOST/a?b HTTP/1.1\r\nHost: HOST\r\n\r\n",
    "absolute form with no path": "GET https://HOST HTTP/1.1\r\nHost: HOST\r\n\r\n",
    "absolute form with only a query": "GET https://HOST?a HTTP/1.1\r\nHost: HOST\r\n\r\n",
    "asterisk for a GET": "GET * HTTP/1.1\r\nHost: HOST\r\n\r\n",
    "asterisk for OPTIONS": "OPTIONS * HTTP/1.1\r\nHost: HOST\r\n\r\n",
    "odd bytes in the target": "GET /a/%2F/./b//{c}|[d]^?e={f}|[g]`^%zz HTTP/1.1\r\nHost: HOST\r\n\r\n",
    "UTF-8 in the target": "GET /caf\xc3\xa9?\xc3\xa9 HTTP/1.1\r\nHost: HOST\r\n\r\n",
    "empty query": "GET /a? HTTP/1.1\r\nHost: HOST\r\n\r\n",
    "space in the target": "GET /a b HTTP/1.1\r\nHost: HOST\r\n\r\n",
    "unknown method": f"PROPFIND / HTTP/1.1\r\nHost: HOST\r\n{HI}",
    "GET with a body": f"GET / HTTP/1.1\r\nHost: HOST\r\n{HI}",
    "HEAD": "HEAD / HTTP/1.1\r\nHost: HOST\r\n\r\n",
    "blank line first": f"\r\n{GET}",
    "bare line feeds": "GET / HTTP/1.1\nHost: HOST\nX-A: 1\n\n",
    "empty and Latin-1 values": f"{POST}X-A:\r\nX-A: \t\xe9 \r\n{HI}",
    "folded header": f"{POST}X-A: 1\r\n 2\r\n{HI}",
    "space before a colon": f"{POST}X-A : 1\r\n{HI}",
    "NUL in a value": f"{POST}X-A: 1\0002\r\n{HI}",
    "POST with no body": f"{POST}\r\n",
    "POST with an empty body": f"{POST}Content-Length: 0\r\n\r\n",
    "signed length": f"{POST}Content-Length: +2\r\n\r\nhi",
    "two lengths": f"{POST}Content-Length: 1\r\n{HI}",
    "length and chunks": f"{POST}Content-Length: 1\r\n{CHUNKED}2\r\nhi\r\n0\r\n\r\n",
    "chunks in HTTP/1.0": f"POST / HTTP/1.0\r\nHost: HOST\r\n{CHUNKED}2\r\nhi\r\n0\r\n\r\n",
    "chunk extensions and trailers": f"{POST}{CHUNKED}1;a=b\r\nh\r\n1\r\ni\r\n0\r\nX-Sum: 1\r\n\r\n",
    "bad chunk size": f"{POST}{CHUNKED}0x2\r\nhi\r\n0\r\n\r\n",
    "header named in Connection": f"{POST}Connection: x-a\r\nX-A: 1\r\n{HI}",
    "length named in Connection": f"{POST}Connection: content-length\r\n{HI}",
}
RESPONSES = {
    "ends at close": f"{OK}\r\nhi",
    "HTTP/1.0 response": f"HTTP/1.0 200 OK\r\n{HI}",
    "no reason phrase": f"HTTP/1.1 200\r\n{HI}",
    "unknown status": f"HTTP/1.1 599 Odd\r\n{HI}",
    "204 with a body": f"HTTP/1.1 204 No Content\r\n{HI}",
    "304 with a length": "HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n",
    "early hints": f"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n{OK}{HI}",
    "repeated and empty headers": f"{OK}X-A: 1\r\nX-A:\r\nX-A: \xe9\r\n{HI}",
    "folded response header": f"{OK}X-A: 1\r\n 2\r\n{HI}",
    "space before a response's colon": f"{OK}X-A : 1\r\n{HI}",
    "bare line feeds in a response": "HTTP/1.1 200 OK\nContent-Length: 2\n\nhi",
    "response with trailers": f"{OK}Trailer: X-Sum\r\n{CHUNKED}2\r\nhi\r\n0\r\nX-Sum: 1\r\n\r\n",
    "response with length and chunks": f"{OK}Content-Length: 1\r\n{CHUNKED}2\r\nhi\r\n0\r\n\r\n",
    "response with two lengths": f"{OK}Content-Length: 1\r\n{HI}",
    "unknown coding": f"{OK}Transfer-Encoding: gzip\r\n\r\nhi",
    "more than its length": f"{OK}{HI} and more",
    "less than its length": f"{OK}Content-Length: 9\r\n\r\nhi",
    "chunks cut short": f"{OK}{CHUNKED}2\r\nhi\r\n",
    "head cut short": OK,
    "response header named in Connection": f"{OK}Connection: x-a\r\nX-A: 1\r\n{HI}",
    "nothing": "",
}
EXCHANGES = {name: (request, OK + HI) for name, request in REQUESTS.items()}
EXCHANGES |= {name: (GET, response) for name, response in RESPONSES.items()}

# What Wakegate does instead: the app's view, then the visitor's.
SEEN_GET, SEEN_POST, ANSWERED = ("GET /", [], b""), ("POST /", [], b"hi"), (200, [], b"hi")
DIFFERENCES = {
    # A proxy forwards it (RFC 9112, 3.2.4).
    "asterisk for OPTIONS": (("OPTIONS *", [], b""), ANSWERED),
    # The chunks win, and the next hop is framed afresh (RFC 9112, 6.3).
    "length and chunks": (SEEN_POST, ANSWERED),
    "response with length and chunks": (SEEN_GET, ANSWERED),
    # A proxy must remove these (RFC 9110, 7.6.1).
    "header named in Connection": (SEEN_POST, ANSWERED),
    "response header named in Connection": (SEEN_GET, ANSWERED),
    # A proxy may mend the first, and must mend the second (RFC 9112, 5.2 and 5.1).
    "folded response header": (SEEN_GET, (200, ["1 2"], b"hi")),
    "space before a response's colon": (SEEN_GET, (200, ["1"], b"hi")),
}


class App(socketserver.StreamRequestHandler):
    def handle(self):
        start = self.rfile.readline().decode("latin-1")
        headers, body = http.client.parse_headers(self.rfile), b""
        if headers["transfer-encoding"]:
            while (line := self.rfile.readline()) and (size := int(line, 16)):
                body += self.rfile.read(size + 2)[:-2]
            if not line:
                return
            http.client.parse_headers(self.rfile)
        body += self.rfile.read(int(headers["content-length"] or 0))
        if start:
            self.server.seen = (start.rpartition(" ")[0], headers.get_all("x-a", []), body)
            self.wfile.write(self.server.reply)


@pytest.fixture(scope="module")
def app():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 9100), App) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def nginx(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nginx")
    (folder / "conf").write_text(NGINX)
    with subprocess.Popen(["nginx", "-e", "stderr", "-p", folder, "-c", "conf"]) as process:
        wait_for_port(9101)
        yield
        process.terminate()


@pytest.fixture(scope="module")
def preview(gateway):
    relay = [str(Path(os.environ["RIG_WAKEGATE"]).with_name("examples") / "test-app"), "127.0.0.1:9102"]
    fields = {"ports": [9102], "env": {"RELAY_TO": "127.0.0.1:9100"}, "host_header": "public"}
    return urllib.parse.urlsplit(gateway.create(backend="process", command=relay, **fields).url)


def outcome(app, stream, request, reply):
    app.seen, app.reply = None, reply.encode("latin-1")
    with stream:
        stream.sendall(request.encode("latin-1"))
        try:
            response = http.client.HTTPResponse(stream, method=request.split()[0])
            response.begin()
            if response.status == 103:
                response.headers = None
                response.begin()
            body = response.read()
        except (http.client.IncompleteRead, ConnectionError):
            return app.seen, "broken off"
    # A proxy's own errors have its own words.
    is_own = 400 <= response.status < 599
    return app.seen, response.status if is_own else (response.status, response.headers.get_all("x-a", []), body)


@pytest.mark.parametrize("name", EXCHANGES)
def test_an_exchange_ends_as_it_does_through_nginx(app, nginx, preview, name):
    request, reply = EXCHANGES[name]
    request = request.replace("HOST", preview.netloc)
    ours = outcome(app, connect(preview.hostname, preview.port).sock, request, reply)
    theirs = outcome(app, socket.create_connection(("127.0.0.1", 9101), timeout=60), request, reply)
    assert ours == DIFFERENCES.get(name, theirs)
