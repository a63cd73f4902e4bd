"""Submitted jobs on one server, with SQLite."""

import asyncio
import json
import shlex
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import tensorflow.compat.v1 as tf

import regraft
from regraft.v1 import regraft_pb2 as pb
from regraft.v1 import regraft_pb2_grpc
from support import models, stock
from support.graphs import graph_to_y, relu_graph
from support.layers import SIZE, SWAP, assert_swapped, layer
from support.servers import command, eventually, serve

FOREVER = "hazard_sleep(amount=600)"


def reason_of(call, *arguments, **options):
    with pytest.raises(regraft.RegraftError) as caught:
        call(*arguments, **options)
    return caught.value.reason


def test_a_job_needs_neither_its_input_nor_its_client(server, client, tmp_path):
    (source := tmp_path / "m.pb").write_bytes(layer(60))
    with regraft.Client(server.address) as first:
        id = first.submit(source, SWAP).id
    source.unlink()
    assert_swapped(client.job(id).result(60), 60)
    info = client.job(id).info()
    assert (info.state, info.verdict, info.model) == ("done", "changed", str(source))
    assert info.created <= info.ended and (info.expires - info.ended).total_seconds() == 7 * 86400


def test_a_saved_model_comes_back_with_its_variables(client, tmp_path):
    job = client.submit(models.saved_model(tmp_path / "in"), "replace_op(old=Relu, new=Elu)")
    stock.assert_close(models.elu(models.X @ models.KERNEL), job.result(60).function()(models.X))


def test_a_search_can_be_submitted(client):
    job = client.submit_tune(layer(61), goal="size")
    assert job.result(120).report.goal == "size" and job.info().method == "Tune"


def test_a_failed_job_raises_what_the_direct_call_would(client):
    job = client.submit(relu_graph(), outputs="yy")
    with pytest.raises(regraft.RegraftError, match="Did you mean 'y") as caught:
        job.result(60)
    assert (caught.value.reason, job.state) == ("UNKNOWN_NAME", "failed")


def test_a_failed_check_is_a_result(client):
    graph = graph_to_y(tf.tanh)
    with pytest.raises(regraft.ValidationError):
        (job := client.submit(graph, "hazard_wrong_tanh")).result(60)
    assert (job.state, job.result(check=False).report.verdict) == ("done", "diverged")
    assert client.submit(graph, "hazard_wrong_tanh", check=False).result(60).report.divergence


def test_a_misspelt_argument_is_refused_at_once(client):
    with pytest.raises(TypeError, match="output"):
        client.submit(relu_graph(), output="y")


@pytest.mark.parametrize(("pipeline", "runs"), [("hazard_crash", 1), ("hazard_kill_self", 2)])
def test_a_job_that_kills_its_worker_fails(server, client, pipeline, runs):
    before = server.metric("regraft_worker_deaths_total")
    assert reason_of(client.submit(relu_graph(), pipeline).result, 60) == "WORKER_DIED"
    assert server.metric("regraft_worker_deaths_total") == before + runs


def test_a_wait_shows_progress_and_its_timeout_leaves_the_job_running(server, client):
    job, phases = client.submit(relu_graph(), FOREVER), []
    eventually(lambda: job.info().progress and job.info().progress.phase == "transforming")
    assert reason_of(job.result, 0.5, progress=phases.append) == "DEADLINE_EXCEEDED"
    assert "hazard_sleep" in phases[-1].detail and job.state == "running"
    job.cancel()
    assert (job.state, reason_of(job.result)) == ("cancelled", "CANCELLED")
    eventually(lambda: not server.metric("regraft_jobs_in_flight") and not server.spooled_files())


def test_cancelling_a_job_that_has_ended_does_nothing_and_deleting_removes_it(client):
    (job := client.submit(layer(62), SWAP)).result(60)
    job.cancel()
    assert_swapped(job.result(), 62)
    job.delete()
    assert reason_of(job.info) == "UNKNOWN_JOB" and job.id not in [j.id for j in client.jobs()]


def test_one_key_gives_one_job_also_to_rivals(server, client):
    model = layer(63)
    with ThreadPoolExecutor(4) as pool:
        rivals = [pool.submit(client.submit, model, SWAP, idempotency_key="k") for _ in range(4)]
    (id,) = {rival.result().id for rival in rivals}
    assert_swapped(client.job(id).result(60), 63)
    assert client.submit(model, SWAP, idempotency_key="k").listed.state == "done"
    assert reason_of(client.submit, layer(64), SWAP, idempotency_key="k") == "BAD_ARGUMENT"
    assert client.submit(model, SWAP).id != id


def test_pages_neither_repeat_nor_skip_while_jobs_are_added(server, client):
    ids = [client.submit(relu_graph(), "", validate=False).id for _ in range(5)]
    with grpc.insecure_channel(server.address) as channel:
        ask = regraft_pb2_grpc.RegraftServiceStub(channel).ListJobs
        first = ask(pb.ListJobsRequest(page_size=3))
        newest = client.submit(relu_graph(), "", validate=False)
        second = ask(pb.ListJobsRequest(page_size=2, page_token=first.next_page_token))
        with pytest.raises(grpc.RpcError, match="page token"):
            ask(pb.ListJobsRequest(page_token="x"))
    assert [job.id for job in (*first.jobs, *second.jobs)] == ids[::-1]
    assert [job.id for job in client.jobs(limit=2)] == [newest.id, ids[-1]]
    newest.result(60)


def test_the_asyncio_client_has_the_same(server):
    async def use():
        async with regraft.AsyncClient(server.address) as client:
            job = await client.submit(layer(65), SWAP)
            result = await client.job(job.id).result(60)
            return result, (await job.info()).state, job.id in [j.id for j in await client.jobs()]

    result, *rest = asyncio.run(use())
    assert_swapped(result, 65)
    assert rest == ["done", True]


def test_the_command_line_detaches_and_says_how_to_fetch(cli, tmp_path):
    (tmp_path / "my model.pb").write_bytes(relu_graph().SerializeToString())
    words = "transform", "my model.pb", "-o", "a b.pbtxt", "-t", SWAP, "--report", "r.json"
    done = cli(*words, "--detach", cwd=tmp_path)
    assert done.returncode == 0 and not (tmp_path / "a b.pbtxt").exists()
    _, *fetch = shlex.split(done.stderr.partition("you run: ")[2])
    assert cli(*fetch, cwd=tmp_path).stdout.startswith("changed")
    assert 'op: "Tanh"' in (tmp_path / "a b.pbtxt").read_text() and (tmp_path / "r.json").exists()
    id = done.stdout.strip()
    assert json.loads(cli("jobs", "show", id, "--json").stdout)["verdict"] == "changed"
    assert "done: changed" in cli("jobs", "list", "--limit", "1").stdout
    assert cli("jobs", "cancel", id).stdout.split() == [id, "done"]
    assert cli("jobs", "delete", id).returncode == 0
    gone = cli("jobs", "show", id)
    assert gone.returncode == 2 and "has no job" in gone.stderr


def test_a_private_server_keeps_jobs_only_in_a_store_that_it_is_given(tmp_path):
    (tmp_path / "m.pb").write_bytes(relu_graph().SerializeToString())
    words = "transform", "m.pb", "-t", SWAP, "--detach"
    refused = command(*words, cwd=tmp_path)
    assert refused.returncode == 2 and "REGRAFT_STORE" in refused.stderr
    id = command(*words, cwd=tmp_path, REGRAFT_STORE="store").stdout.strip()
    fetched = command("jobs", "fetch", id, "-o", "out.pb", cwd=tmp_path, REGRAFT_STORE="store")
    assert fetched.returncode == 0 and b"Tanh" in (tmp_path / "out.pb").read_bytes()
    with regraft.local(1, spool=tmp_path / "spool") as private:
        assert_swapped(private.submit(layer(66), SWAP).result(60), 66)
    assert not list((tmp_path / "spool").iterdir())


def test_a_caller_has_limits_of_its_own_and_results_expire(tmp_path):
    (tmp_path / "tokens").write_text("a\nb\n")
    flags = f"--token-file={tmp_path / 'tokens'} --store={tmp_path / 'store'} --keep-results=3"
    flags += f" --max-caller-jobs=2 --max-caller-store={3 * SIZE}"
    with serve(tmp_path, *flags.split(), hazards=True) as server:
        a, b = (regraft.Client(server.address, token=token) for token in "ab")
        held = [a.submit(layer(1), FOREVER)]
        with pytest.raises(regraft.RegraftError, match=r"--max-caller-store.*jobs delete"):
            a.submit(layer(2))
        held.append(a.submit(relu_graph(), FOREVER))
        with pytest.raises(regraft.RegraftError, match="--max-caller-jobs"):
            a.submit(relu_graph())
        other = b.submit(layer(1), SWAP)
        calls = (b.job(held[0].id).cancel, b.job(held[0].id).delete, a.job(other.id).result)
        assert {reason_of(call) for call in calls} == {"UNKNOWN_JOB"}
        for job in held:
            job.cancel()
        assert_swapped(other.result(60), 1)
        eventually(lambda: not b.jobs() and not list((tmp_path / "store/jobs").iterdir()))
        assert reason_of(other.result) == "UNKNOWN_JOB"
        assert [entry for entry in server.log() if entry["level"] != "info"] == []


def test_jobs_and_models_outlast_a_stop_and_damage_is_never_a_result(tmp_path):
    store = tmp_path / "mod\u00e8les 100%25?"
    flags = f"--store={store}", "--drain-time=0"
    with serve(tmp_path / "first", *flags, hazards=True) as first:
        client = regraft.Client(first.address)
        (spoilt := client.submit(layer(1), SWAP)).result(60)
        running = client.submit(layer(1), f"hazard_sleep(amount=3) {SWAP}")
        waiting = client.submit(layer(2), "hazard_sleep(amount=60)")
        eventually(lambda: running.state == "running")
    assert first.process.returncode == 0 and first.log()[-1]["message"] == "stopped"
    with sqlite3.connect(store / "regraft-jobs.sqlite") as db:
        query = "SELECT folder, starts FROM regraft_jobs ORDER BY number"
        folders, starts = zip(*db.execute(query), strict=True)
    assert starts == (1, 0, 0)  # A stop is not held against the job that it interrupts.
    next(store.glob(f"jobs/{folders[0]}/result-*/0")).write_bytes(layer(3))
    (store / f"jobs/{folders[2]}/inputs/0").write_bytes(layer(3))
    with serve(tmp_path / "second", *flags, hazards=True) as second:
        client = regraft.Client(second.address)
        assert_swapped(client.job(running.id).result(60), 1)
        for job in (spoilt, waiting):
            with pytest.raises(regraft.RegraftError, match="damaged"):
                client.job(job.id).result(60)
        assert second.received(lambda: client.transform(layer(1), SWAP)) == 0


def test_a_job_whose_servers_keep_dying_under_it_fails(tmp_path):
    flags = (f"--store={tmp_path / 'store'}",)
    with serve(tmp_path / "first", *flags, hazards=True) as first:
        job = regraft.Client(first.address).submit(relu_graph(), FOREVER)
        eventually(lambda: job.state == "running")
        first.process.kill()
    with sqlite3.connect(tmp_path / "store/regraft-jobs.sqlite") as db:
        # As after two more deaths, and once the heartbeat is overdue.
        assert db.execute("UPDATE regraft_jobs SET starts = 3 WHERE starts = 1").rowcount == 1
        db.execute("UPDATE regraft_replicas SET seen = ?", [time.time() - 60])
    with (
        serve(tmp_path / "second", *flags, hazards=True) as second,
        pytest.raises(regraft.RegraftError, match="died 3 times"),
    ):
        regraft.Client(second.address).job(job.id).result(60)
