"""The configuration in docs/guides/deploying.md, in a real nginx."""

import re
import socket
import subprocess
from contextlib import asynccontextmanager

import pytest

from tests import ROOT
from tests.http.clients import ENDLESS, HI, Site, encode, eventually

DOCUMENT = ROOT / "docs/guides/deploying.md"
AROUND = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    {documented}
}}
"""


@asynccontextmanager
async def behind_nginx(site, folder):
    with socket.create_server(("127.0.0.1", 0)) as sock:
        port = sock.getsockname()[1]
    [documented] = re.findall(r"```nginx\n(.*?)```", DOCUMENT.read_text(), re.DOTALL)
    here = {":8000": f":{site.port}", ":8080": f":{port}", "/var/log/nginx": str(folder)}
    for theirs, ours in here.items():
        assert documented.count(theirs) == 1
        documented = documented.replace(theirs, ours)
    (folder / "nginx.conf").write_text(AROUND.format(documented=documented))
    command = ["nginx", "-p", folder, "-c", "nginx.conf", "-e", "error.log"]
    with subprocess.Popen(command) as nginx:  # noqa: ASYNC220
        try:
            await eventually((folder / "nginx.pid").exists)  # Written once it listens.
            yield Site(port)
        finally:
            nginx.kill()


@pytest.mark.parametrize("how", ["close", "reset", "half-close"])
@pytest.mark.parametrize("stream", [True, False])
async def test_events_arrive_early_and_a_disconnect_cancels(site, tmp_path, how, stream):
    request = encode("POST", "/v1/completions", ENDLESS | {"stream": stream})
    async with behind_nginx(site, tmp_path) as proxy, proxy.connect(request) as client:
        if stream:
            await client.head()
            await client.until_events(2)
        await eventually(lambda: site.requests.running == 1)
        await client.leave(how)
        await eventually(lambda: site.requests.cancelled == 1)
    assert (site.requests.completed, site.runtime.statistics().blocks.leased) == (0, 0)


async def test_the_page_can_generate_and_its_url_stays_out_of_the_access_log(site, tmp_path):
    async with behind_nginx(site, tmp_path) as proxy:
        page = {"host": f"localhost:{proxy.port}", "origin": f"http://localhost:{proxy.port}"}
        created = await proxy.ask("POST", "/streams", {"messages": HI, "max_tokens": 3}, **page)
        read = await proxy.ask("GET", created.json["url"], **page)
        assert read.events[-1]["event"] == "done"
        await proxy.ask("GET", "/health")
        log = tmp_path / "triolet.log"
        await eventually(lambda: "GET /health" in log.read_text())
    assert "POST /streams " in log.read_text()
    assert created.json["id"] not in log.read_text()


async def test_a_body_above_the_default_limit_of_nginx_gets_through(site, tmp_path):
    body = {"prompt": [97], "max_tokens": 1, "user": "a" * 4_000_000}
    async with behind_nginx(site, tmp_path) as proxy:
        assert (await proxy.ask("POST", "/v1/completions", body)).status == 200
