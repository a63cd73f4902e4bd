import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import regraft
from support.graphs import relu_graph
from support.servers import command, eventually, serve

FOREVER = "hazard_sleep(amount=600)"


def is_working(server):
    return server.metric("regraft_jobs_in_flight")


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_crash_costs_only_its_request(server, client):
    before = server.metric("regraft_worker_deaths_total", cause="crash")
    with pytest.raises(regraft.RegraftError, match="SIGABRT") as caught:
        client.transform(relu_graph(), "hazard_crash")
    assert caught.value.reason == "WORKER_DIED"
    assert server.metric("regraft_worker_deaths_total", cause="crash") == before + 1
    assert client.transform(relu_graph()).report.verdict == "equivalent"


def test_a_deadline_ends_the_job(server, client):
    with pytest.raises(regraft.RegraftError) as caught:
        client.transform(relu_graph(), FOREVER, timeout=2)
    assert caught.value.reason == "DEADLINE_EXCEEDED"
    assert eventually(lambda: not is_working(server) and not server.spooled_files())


def test_cancelling_a_task_kills_its_worker(server):
    async def start_and_cancel():
        async with regraft.AsyncClient(server.address) as client:
            task = asyncio.create_task(client.transform(relu_graph(), FOREVER))
            await asyncio.to_thread(eventually, lambda: is_working(server))
            workers = server.workers()
            task.cancel()
            return await asyncio.to_thread(eventually, lambda: any(map(is_gone, workers)))

    assert asyncio.run(start_and_cancel())
    assert eventually(lambda: not is_working(server) and not server.spooled_files())


def test_killed_workers_and_forkserver_are_replaced_and_sigterm_drains(tmp_path):
    with serve(tmp_path, hazards=True) as server, regraft.Client(server.address) as client:
        eventually(server.workers)
        for process in server.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "forkserver" in " ".join(process.cmdline()):
                    process.kill()
        eventually(
            lambda: (
                server.metric("regraft_worker_deaths_total")
                or any(e["level"] == "error" for e in server.log())
            )
        )
        assert client.transform(relu_graph()).report.verdict == "equivalent"
        with ThreadPoolExecutor() as pool:
            job = pool.submit(client.transform, relu_graph(), "hazard_sleep(amount=2)")
            eventually(lambda: is_working(server))
            server.process.terminate()
            assert job.result().report.verdict == "equivalent"
        assert server.process.wait(60) == 0
    assert not list((tmp_path / "spool").iterdir())


def test_nothing_outlives_a_killed_server_and_the_next_one_cleans_up(tmp_path):
    with (
        serve(tmp_path, hazards=True) as server,
        regraft.Client(server.address, retries=0) as client,
        ThreadPoolExecutor() as pool,
    ):
        job = pool.submit(client.transform, relu_graph(), FOREVER)
        eventually(lambda: is_working(server))
        family = server.descendants()
        server.process.kill()
        assert job.exception().reason == "UNAVAILABLE"
        assert eventually(lambda: all(map(is_gone, family)))
        assert server.spooled_files()
    with regraft.local(1, spool=tmp_path / "spool") as private:
        assert not server.spooled_files()
        folder = Path(private._transport.addresses[0].removeprefix("unix:")).parent
        assert folder.stat().st_mode & 0o777 == 0o700
    assert not folder.exists()


def test_calls_move_on_from_a_server_that_is_down(server, tmp_path):
    with regraft.Client([f"unix:{tmp_path}/nobody", server.address]) as client:
        assert [client.transform(relu_graph()).report.verdict for _ in range(2)] == [
            "equivalent"
        ] * 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--listen=0.0.0.0:0"], "--allow-unauthenticated"),
        (["--listen=nonsense"], "Write HOST:PORT"),
        (["--tls-cert=a.pem"], "go together"),
        (["--max-upload=lots"], "'lots' is not a size"),
        (["--devices=gpu"], "NVML finds no GPU"),
        (
            ["--listen=127.0.0.1:0", "--metrics-listen=", "--import-module=no_such_module"],
            "no_such_module",
        ),
    ],
)
def test_a_server_that_cannot_start_says_why(flags, words):
    done = command("serve", *flags, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr
