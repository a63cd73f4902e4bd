import io
import socket
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import tensorflow as tf2
import tensorflow.compat.v1 as tf

import regraft
from regraft.v1 import regraft_pb2 as pb
from regraft.v1 import regraft_pb2_grpc
from regraft_service.server.spooled import expected_memory
from support.graphs import graph_of, relu_graph
from support.servers import eventually, serve

FLAGS = """--max-upload=1MiB --max-spool=1MiB --max-files=5 --max-text=10KiB --max-constant=1MiB
--max-nodes=50 --max-nesting=8 --max-job-time=8 --max-job-memory=1GiB --max-stall=1 --workers=2
--memory=300MiB"""


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    with serve(
        tmp_path_factory.mktemp("tight"), *FLAGS.split(), hazards=True, REGRAFT_MAX_QUEUE="0"
    ) as server:
        yield server


@pytest.fixture
def client(tight):
    with regraft.Client(tight.address) as connected:
        yield connected
    assert eventually(lambda: not tight.spooled_files())


def zipped(count, size):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for index in range(count):
            archive.writestr(str(index), bytes(size))
    return data.getvalue()


def tarred_folders(count):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for index in range(count):
            info = tarfile.TarInfo(str(index))
            info.type = tarfile.DIRTYPE
            archive.addfile(info)
    return data.getvalue()


def nested(depth):
    function = tf.negative
    for _ in range(depth):
        function = tf2.function(lambda x, inner=function: inner(x))
    return graph_of(function)


CASES = {
    "--max-upload": (lambda: bytes(2 << 20), {}),
    "--max-upload ": (lambda: zipped(1, 2 << 20), {}),
    "--max-spool": (lambda: bytes(600 << 10), {}),
    "--max-files": (lambda: zipped(6, 1), {}),
    "--max-files ": (lambda: tarred_folders(6), {}),
    "--max-spool ": (relu_graph, {"pipeline": "hazard_fill_disk(amount=2e6)"}),
    "--max-text": (lambda: b"# padding\n" * 2000, {}),
    "--max-nodes": (lambda: graph_of(lambda x: [-x for _ in range(60)]), {}),
    "--max-nesting": (lambda: nested(9), {}),
    "--max-nesting ": (
        relu_graph,
        {"pipeline": "apply_rules", "rules": f"rule r: Relu(x) => {'Abs(' * 9}x{')' * 9};"},
    ),
    "--max-job-time": (relu_graph, {"pipeline": "hazard_sleep(amount=600)"}),
    "--max-job-memory": (relu_graph, {"pipeline": "hazard_allocate(amount=2e9)"}),
    "--max-job-memory ": (relu_graph, {"pipeline": "hazard_allocate_in_cpp(amount=4e9)"}),
}


@pytest.mark.parametrize("flag", CASES)
def test_a_refusal_names_the_limits_flag_and_costs_only_that_request(client, flag):
    build, options = CASES[flag]
    with pytest.raises(regraft.RegraftError) as caught:
        client.transform(build(), **options)
    assert caught.value.reason == "LIMIT_EXCEEDED" and flag.strip() in str(caught.value)
    assert client.transform(relu_graph(), validate=False).report.nodes_after == 2


def test_a_few_bytes_that_stand_for_a_huge_constant_are_not_expanded(client):
    graph = graph_of(lambda x: tf.nn.relu(x * tf.reduce_sum(tf.constant(2.0, shape=[10**9]))))
    report = client.transform(graph, "replace_op(old=Relu, new=Elu) fold_constants").report
    assert report.verdict == "unverified" and "--max-constant" in report.reason


def test_a_stalled_upload_times_out(tight):
    over = threading.Event()

    def requests():
        yield pb.TransformRequest(job={"files": [{"name": "model/g", "size": 9}]})
        over.wait(60)

    with grpc.insecure_channel(tight.address) as channel, pytest.raises(grpc.RpcError) as caught:
        list(regraft_pb2_grpc.RegraftServiceStub(channel).Transform(requests()))
    over.set()
    assert "--max-stall" in caught.value.details()


def test_jobs_wait_for_memory_and_a_full_queue_is_retried(tight, client):
    def nap(using):
        return using.transform(relu_graph(), "hazard_sleep(amount=3)", validate=False)

    with ThreadPoolExecutor(3) as pool, regraft.Client(tight.address, retries=0) as impatient:
        first = [pool.submit(nap, client) for _ in range(2)]
        # There are two workers, but expected memory for one job only.
        eventually(
            lambda: (
                tight.metric("regraft_jobs_in_flight") == tight.metric("regraft_jobs_queued") == 1
            )
        )
        with pytest.raises(regraft.RegraftError, match="--max-queue") as caught:
            nap(impatient)
        assert caught.value.reason == "QUEUE_FULL"
        assert all(job.result().report.steps for job in (*first, pool.submit(nap, client)))


def test_a_dead_replica_does_not_use_up_the_retries_while_another_is_only_busy(tmp_path):
    with (
        serve(tmp_path, "--max-queue=0", hazards=True) as server,
        socket.socket() as dead,
        ThreadPoolExecutor(2) as pool,
    ):
        dead.bind(("127.0.0.1", 0))
        addresses = [server.address, f"127.0.0.1:{dead.getsockname()[1]}"]
        with regraft.Client(addresses, retries=1) as patient, regraft.Client(addresses[0]) as hog:
            pool.submit(hog.transform, relu_graph(), "hazard_sleep(amount=600)")
            eventually(lambda: server.metric("regraft_jobs_in_flight") == 1)
            waiting = pool.submit(patient.transform, relu_graph())
            eventually(
                lambda: (
                    waiting.done()
                    or server.metric("regraft_requests_total", code="RESOURCE_EXHAUSTED") >= 5
                )
            )
            for _ in addresses:  # Whichever is tried last, the error is the live server's.
                with (
                    regraft.Client(addresses, retries=0) as impatient,
                    pytest.raises(regraft.RegraftError, match="--max-queue"),
                ):
                    impatient.transform(relu_graph())
                addresses.reverse()
            hog.close()
            assert waiting.result().report.verdict == "equivalent"


@pytest.mark.parametrize(
    "name", ["variables/variables.data-00000-of-00001", "checkpoint-00000-of-00002", "checkpoint"]
)
def test_variables_are_expected_to_take_more_memory_than_constants(name):
    def expected(file):
        return expected_memory(pb.TransformJob(files=[{"name": f"model/{file}", "size": 10**10}]))

    assert round(expected("graph.pb") / 1e10) == 3 and round(expected(name) / 1e10) == 5


def test_a_refused_request_gets_the_next_place_ahead_of_a_newcomer(tmp_path):
    release = threading.Event()

    def slow_upload():
        yield pb.TransformRequest(job={"files": [{"name": "model/g", "size": 9}]})
        release.wait(60)

    with serve(tmp_path, "--max-queue=2") as server, grpc.insecure_channel(server.address) as line:
        stub = regraft_pb2_grpc.RegraftServiceStub(line)

        def is_refused(request_id):
            with pytest.raises(grpc.RpcError) as caught:
                list(stub.Transform(iter([pb.TransformRequest(job={})]), 60, request_id))
            return caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED

        holders = [stub.Transform(slow_upload()) for _ in range(3)]
        eventually(lambda: server.metric("regraft_jobs_queued") == 3)
        early, late = ([("x-request-id", name * 16)] for name in "ab")
        assert is_refused(early)
        holders[0].cancel()
        eventually(lambda: server.metric("regraft_jobs_queued") == 2)
        assert is_refused(late) and not is_refused(early)
        release.set()
