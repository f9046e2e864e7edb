"""The first load of a stock Vite React app in Chromium, on a throttled line."""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from bench.options import Options
from bench.peers import WAKEGATE, Proxy, behind, start_gateway
from bench.report import print_table, ratios, with_spread
from bench.stage import PORTS, Stage, new_stage

BYTES_A_SECOND = 20_000_000 // 8
LINE = {"offline": False, "latency": 40, "downloadThroughput": BYTES_A_SECOND, "uploadThroughput": BYTES_A_SECOND}
NOTE_FIRST_RENDER = """new MutationObserver(() => {
    if (document.querySelector('#root button')) window.rendered ??= performance.now()
}).observe(document, {childList: true, subtree: true})"""
LEVELS = {
    **{f"zstd {level}": f"gateway.zstd_level = {level}" for level in (1, 3, 6, 9)},
    **{f"gzip {level}": f"gateway.zstd_level = 0\ngateway.gzip_level = {level}" for level in (1, 2, 4, 6)},
}


def vite_behind(stage: Stage, name: str, settings: str) -> tuple[Proxy, int]:
    port = next(PORTS)
    project = stage.folder / f"vite-{port}"
    subprocess.run(["cp", "-a", Path(os.environ["RIG_APPS"], "vite"), project], check=True)
    command = ["npm", "--prefix", str(project), "run", "dev", "--", "--host", "127.0.0.1", "--port", str(port)]
    return behind(start_gateway(stage, pinned=False, settings=settings), command, [port], name), port


def first_load(browser: Browser, proxy: Proxy) -> float:
    """Milliseconds until React has rendered, for a visitor who is signed in and has nothing cached."""
    url = f"https://{proxy.hosts[0].name}:{proxy.port}/"
    with browser.new_context(ignore_https_errors=True) as context:
        name, value = proxy.hosts[0].cookie.split("=")
        context.add_cookies([{"name": name, "value": value, "url": url, "secure": True}])
        page = context.new_page()
        page.add_init_script(NOTE_FIRST_RENDER)
        tools = context.new_cdp_session(page)
        tools.send("Network.enable")
        tools.send("Network.emulateNetworkConditions", LINE)
        page.goto(url)
        return float(page.wait_for_function("window.rendered").json_value())


def compare(proxies: list[Proxy], options: Options) -> None:
    with sync_playwright() as playwright:
        arguments = ["--host-resolver-rules=MAP *.test 127.0.0.1", "--no-proxy-server"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)
        for proxy in proxies:
            # Vite compiles on the first visit.
            first_load(browser, proxy)
        millis = options.interleave(proxies, lambda proxy: first_load(browser, proxy))
    rows = [
        [proxy.name, with_spread(own, 0), with_spread(ratios(own, millis[0]), 2) if own is not millis[0] else ""]
        for proxy, own in zip(proxies, millis, strict=True)
    ]
    print_table(["First load through", "Rendered after, ms", "Times the first"], rows)


def measure(options: Options) -> None:
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    with new_stage() as stage:
        (wakegate, origin), port = vite_behind(stage, WAKEGATE, ""), next(PORTS)
        stage.start(stage.nginx("nginx-default.conf", port, origin=origin), port)
        levels = [] if options.quick else [vite_behind(stage, f"Wakegate, {name}", LEVELS[name])[0] for name in LEVELS]
        compare([wakegate, replace(wakegate, name="Default nginx", port=port), *levels], options)
