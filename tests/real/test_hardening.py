"""Outside tools and a cut cable, against a gateway of this test's own on loopback."""

import csv
import json
import subprocess
import urllib.parse

import pytest

from rig.gateway import serve
from rig.net import connect, wait_until

APP = "require('http').createServer((request, reply) => request.resume().on('end', () => request.url == '/events' "
APP += "? reply.write('open') : reply.end('x'.repeat(request.url == '/' ? 2 : 2e7)))).listen(9200)"


@pytest.fixture(scope="module")
def preview(tmp_path_factory):
    limits = "limits = { tls_handshake_secs = 2, head_secs = 2, stall_secs = 2 }"
    with serve(tmp_path_factory.mktemp("strict"), settings=limits) as gateway:
        yield gateway.create(backend="process", command=["node", "-e", APP], ports=[9200])


@pytest.fixture(scope="module")
def url(preview, tmp_path_factory):
    """Its name resolves to loopback, in the rig's own mount namespace."""
    url, hosts = urllib.parse.urlsplit(preview.url), tmp_path_factory.mktemp("etc") / "hosts"
    hosts.write_text(f"127.0.0.1 localhost {url.hostname}\n")
    subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)
    yield url
    subprocess.run(["umount", "/etc/hosts"], check=True)


@pytest.mark.parametrize("attack", ["-H -i 1", "-B -i 5"], ids=["slow heads", "slow bodies"])
def test_slowhttptest_is_shaken_off_while_others_are_served(url, tmp_path, attack):
    options = f"{attack} -c 200 -r 200 -l 40 -p 10 -g -o {tmp_path}/report -u {url.geturl()}/"
    subprocess.run(["slowhttptest", *options.split()], check=True, capture_output=True)
    seconds = list(csv.DictReader((tmp_path / "report.csv").open()))
    assert max(int(second["Connected"]) for second in seconds) > 50
    assert all(int(second["Service Available"]) for second in seconds)
    assert len(seconds) < 30, "it ends early once all of its connections have been closed"


def test_slowhttptests_slow_readers_keep_nobody_out(url, tmp_path):
    options = f"-X -w 10 -y 20 -n 5 -z 32 -c 50 -r 50 -l 6 -p 10 -g -o {tmp_path}/report -u {url.geturl()}/large"
    subprocess.run(["slowhttptest", *options.split()], check=True, capture_output=True)
    seconds = list(csv.DictReader((tmp_path / "report.csv").open()))
    assert max(int(second["Connected"]) for second in seconds) > 10
    assert all(int(second["Service Available"]) for second in seconds)


def test_testssl_finds_no_weakness(url, tmp_path):
    options = "--quiet --warnings off --nodns none --ip 127.0.0.1 --protocols --standard --pfs --vulnerable --jsonfile"
    subprocess.run(["testssl", *options.split(), tmp_path / "report", url.netloc], capture_output=True, timeout=600)
    findings = {finding["id"]: finding for finding in json.loads((tmp_path / "report").read_text())}
    assert findings["TLS1_3"]["finding"].startswith("offered")
    assert findings["TLS1_1"]["finding"] == "not offered"
    # WARN is for what the tool could not do, and says nothing of the server.
    assert [finding for finding in findings.values() if finding["severity"] not in ("OK", "INFO", "WARN")] == []


def test_a_visitor_who_vanishes_is_noticed(preview, url):
    """Its lease ends, which starts the idle clock."""
    visitor = connect(url.hostname, url.port)
    visitor.request("GET", "/events")
    assert visitor.getresponse().read(4) == b"open"
    before, port = preview.show()["timeout"], visitor.sock.getsockname()[1]
    rule = f"INPUT --protocol tcp --match multiport --ports {port} --jump DROP".split()
    subprocess.run(["iptables", "--insert", *rule], check=True)
    try:
        wait_until(lambda: preview.show()["timeout"] > before + 1000, "the lease ends")
    finally:
        subprocess.run(["iptables", "--delete", *rule], check=True)
