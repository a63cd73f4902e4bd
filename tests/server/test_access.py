import pytest

import regraft
from support import certificates
from support.graphs import relu_graph
from support.servers import command, serve


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    certificates.issue(folder, "server", "client")
    (folder / "tokens").write_bytes(b"\xef\xbb\xbf# team a\r\nopen-sesame\r\nsecond\r\n")
    files = {
        "tls-cert": "server.crt",
        "tls-key": "server.key",
        "tls-client-ca": "ca.crt",
        "token-file": "tokens",
    }
    with serve(folder, *(f"--{flag}={folder / name}" for flag, name in files.items())) as server:
        yield server


def connect(server, **changes):
    folder = server.folder
    full = {
        "ca_file": folder / "ca.crt",
        "cert_file": folder / "client.crt",
        "key_file": folder / "client.key",
        "token": "second",
    }
    return regraft.Client(server.address, retries=0, **full | changes)


def test_a_certificate_and_a_token_get_in(guarded):
    with connect(guarded) as client:
        assert client.transform(relu_graph()).report.verdict == "equivalent"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"token": None}, "UNAUTHENTICATED"),
        ({"token": "secon"}, "UNAUTHENTICATED"),
        ({"cert_file": None, "key_file": None}, "UNAVAILABLE"),
        ({"ca_file": None}, "UNAVAILABLE"),
        ({"ca_file": None, "cert_file": None, "key_file": None}, "UNAVAILABLE"),
    ],
)
def test_anything_less_does_not(guarded, changes, reason):
    with connect(guarded, **changes) as client:
        for call in (client.capabilities, lambda: client.transform(relu_graph())):
            with pytest.raises(regraft.RegraftError) as caught:
                call()
            assert caught.value.reason == reason


def test_the_command_line_takes_the_same_credentials(guarded):
    flags = ["--ca-file=ca.crt", "--cert-file=client.crt", "--key-file=client.key"]
    done = command(
        "transforms",
        "--server",
        guarded.address,
        *flags,
        cwd=guarded.folder,
        REGRAFT_TOKEN="open-sesame",
    )
    assert done.returncode == 0 and "replace_op" in done.stdout
    assert "open-sesame" not in str(guarded.log())
