"""Every command of docs/surgery.md and docs/lossy.md, as a user would paste it.

A `bash` block ends in a comment with the verdict. support/doc_models.py makes the files it names.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.doc_models import BUILDERS
from support.servers import ROOT

PAGE = "".join((ROOT / "docs" / name).read_text() for name in ("surgery.md", "lossy.md"))


def jobs():
    for section in re.split(r"^#{2,} ", PAGE, flags=re.MULTILINE)[1:]:
        heading = re.sub(r"\W+", "_", section.partition("\n")[0].lower())
        for block in re.findall(r"```bash\n(.*?)```", section, re.DOTALL):
            yield pytest.param(block, id=heading)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Gives the folder that holds a model, with any files that belong beside it."""
    folders = {}

    def folder_of(name):
        if name not in folders:
            folders[name] = tmp_path_factory.mktemp("model")
            BUILDERS[name](folders[name] / name)
        return folders[name]

    return folder_of


@pytest.mark.parametrize("block", jobs())
def test_a_job_gives_the_verdict_that_the_page_shows(block, built, server, tmp_path):
    command, _, verdict = block.rstrip().rpartition("\n# ")
    outputs = re.findall(r"\s-o (\S+)", command)
    for name in set(re.findall(r"[\w./-]+", command)).difference(outputs) & set(BUILDERS):
        shutil.copytree(built(name), tmp_path, dirs_exist_ok=True)
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "REGRAFT_SERVER": server.address,
    }
    done = subprocess.run(
        ["bash", "-e", "-c", command], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(rf"^{verdict}\b", done.stdout, re.MULTILINE), done.stdout
    assert [name for name in outputs if not (tmp_path / name).exists()] == []


def test_no_command_escapes_the_test():
    assert len(re.findall(r"^```\w*\nregraft ", PAGE, re.MULTILINE)) == len(list(jobs()))
    assert all(re.search(r"\n# \w+\n$", job.values[0]) for job in jobs())
