"""The proxies under test, each on one core and all in front of one origin."""

import http.client
import urllib.parse
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from bench.options import Options
from bench.stage import OTHER_CORE, PORTS, PROXY_CORE, Stage, on_core, own_program
from bench.usage import Usage
from rig.gateway import Gateway, serve
from rig.net import connect, wait_for_port, wait_until

PASSWORD = "benchmark password"
WAKEGATE = "Wakegate, gate on"
RELAY = "TLS relay, the floor"

# Gives the command that serves on a port.
Origin = Callable[[Stage, int], list[str]]


def file_origin(stage: Stage, port: int) -> list[str]:
    return stage.nginx("origin.conf", port)


def app_origin(_: Stage, port: int) -> list[str]:
    return [own_program("app"), str(port)]


@dataclass(frozen=True)
class Host:
    name: str
    cookie: str


@dataclass(frozen=True)
class Proxy:
    name: str
    usage: Usage
    port: int
    authority: Path
    hosts: Sequence[Host]
    gated: bool


def sign_in(url: str) -> tuple[http.client.HTTPConnection, Host]:
    """An open connection too."""
    parts = urllib.parse.urlsplit(url)
    connection = connect(parts.hostname or "", parts.port or 443)
    connection.request("POST", "/__wakegate/login", urllib.parse.urlencode({"password": PASSWORD}))
    response = connection.getresponse()
    response.read()
    return connection, Host(connection.host, response.headers["set-cookie"].split(";")[0])


def behind(gateway: Gateway, command: list[str], ports: list[int], name: str = WAKEGATE) -> Proxy:
    """Runs the command as a gated sandbox that stays awake, and signs in to each of its ports."""
    fields = {"backend": "process", "preview_password": PASSWORD, "timeout_secs": 86_400}
    hosts = []
    for port, url in zip(ports, gateway.create(command=command, ports=ports, **fields).urls, strict=True):
        wait_for_port(port)
        connection, host = sign_in(url)
        connection.close()
        hosts.append(host)
    return Proxy(name, Usage(gateway.pid), connection.port, gateway.ca, hosts, gated=True)


def start_gateway(stage: Stage, pinned: bool = True, settings: str = "", program: str | None = None) -> Gateway:
    prefix = on_core(PROXY_CORE) if pinned else []
    return stage.running.enter_context(serve(stage.folder / f"gateway-{next(PORTS)}", prefix, settings, program))


def start_all(stage: Stage, origin: Origin, options: Options) -> list[Proxy]:
    """Wakegate comes first. Its sandbox is the origin of the peers too."""

    def wakegate(port: int, name: str, program: str | None) -> Proxy:
        return behind(start_gateway(stage, program=program), on_core(OTHER_CORE) + origin(stage, port), [port], name)

    upstream, auth_service = next(PORTS), next(PORTS)
    proxies = [wakegate(upstream, WAKEGATE, None)]
    if options.baseline:
        proxies.append(wakegate(next(PORTS), "Wakegate, baseline", options.baseline))
    stage.start(on_core(OTHER_CORE) + file_origin(stage, auth_service), auth_service)

    for name, gated, command in peers(stage, upstream, auth_service, for_uploads=origin is app_origin):
        if options.wants_peer(name):
            port = next(PORTS)
            usage = Usage(stage.start(on_core(PROXY_CORE) + command(port), port), with_children=True)
            proxies.append(
                replace(proxies[0], name=name, usage=usage, port=port, authority=stage.certificate, gated=gated)
            )
    for proxy in proxies:
        check_gate(proxy)
    return proxies


def peers(
    stage: Stage, origin: int, auth_service: int, for_uploads: bool
) -> list[tuple[str, bool, Callable[[int], list[str]]]]:
    """Each one's name, whether it has a gate, and its command for a port."""
    values = {"origin": origin, "auth_service": auth_service}
    # For HAProxy, whose defaults are best for small responses but not for uploads.
    values |= {"buffer": 65_536, "window": 262_144} if for_uploads else {"buffer": 16_384, "window": 65_535}

    def own(name: str) -> Callable[[int], list[str]]:
        return lambda port: [own_program(name), *map(str, [port, origin, stage.certificate, stage.key])]

    def caddy(port: int) -> list[str]:
        return ["caddy", "run", "--adapter", "caddyfile", "--config", stage.configure("Caddyfile", port, **values)]

    def traefik(port: int) -> list[str]:
        return [
            "traefik",
            f"--entrypoints.preview.address=127.0.0.1:{port}",
            "--entrypoints.preview.transport.lifecycle.gracetimeout=1s",
            f"--providers.file.filename={stage.configure('traefik.toml', port, **values)}",
            "--serverstransport.maxidleconnsperhost=512",
            "--global.checknewversion=false",
        ]

    return [
        (RELAY, False, own("relay")),
        ("nginx, no gate", False, lambda port: stage.nginx("nginx.conf", port, auth="off", **values)),
        (
            "HAProxy, no gate",
            False,
            lambda port: ["haproxy", "-db", "-f", stage.configure("haproxy.cfg", port, **values)],
        ),
        ("Pingora, no gate", False, own("pingora")),
        ("nginx with auth_request", True, lambda port: stage.nginx("nginx.conf", port, auth="/auth", **values)),
        ("Caddy with forward auth", True, caddy),
        ("Traefik with forward auth", True, traefik),
    ]


def check_gate(proxy: Proxy) -> None:
    def status() -> int | None:
        with suppress(OSError), closing(connect(proxy.hosts[0].name, proxy.port)) as connection:
            connection.request("GET", "/1k")
            return connection.getresponse().status
        return None

    # Traefik listens before it has read its routes.
    expected = 401 if proxy.gated else 200
    wait_until(lambda: status() == expected, f"{proxy.name} answers {expected} to a request with no cookie")
