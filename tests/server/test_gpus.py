import pytest

import regraft
from regraft_service.server import gpus
from support.graphs import relu_graph
from support.servers import serve

THREE = [
    gpus.Gpu(index, f"GPU-{uuid}", "card") for index, uuid in enumerate(("aa11", "aa22", "bb33"))
]


@pytest.mark.parametrize(
    ("setting", "indices"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        ("2, 0", [2, 0]),
        ("0,7,1", [0]),
        ("GPU-bb,1", [2, 1]),
        ("GPU-aa", []),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(setting, indices):
    assert [gpu.index for gpu in gpus.visible(THREE, setting)] == indices


@pytest.mark.skipif(bool(gpus.discover()), reason="this machine has a GPU")
def test_asking_for_a_gpu_where_there_is_none_is_an_error(client):
    with pytest.raises(regraft.RegraftError) as caught:
        client.transform(relu_graph(), device="gpu")
    assert caught.value.reason == "NO_DEVICE"
    assert client.transform(relu_graph(), device="cpu").report.device == "cpu"


@pytest.mark.skipif(not gpus.discover(), reason="NVML finds no GPU")
def test_a_confined_worker_validates_on_the_gpu(tmp_path):
    with serve(tmp_path, "--devices=gpu") as server, regraft.Client(server.address) as client:
        report = client.transform(relu_graph(), device="both").report
        assert (report.verdict, report.device) == ("equivalent", "gpu and cpu")
        assert server.metric("regraft_gpu_memory_capacity_bytes") > 0
