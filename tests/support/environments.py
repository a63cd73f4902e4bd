"""Fresh virtual environments, outside the checkout."""

import subprocess
import sys


def uv(*words):
    subprocess.run([sys.executable, "-m", "uv", "-q", *map(str, words)], check=True)


def environment(folder, python, *requirements):
    """The folder of its programs."""
    uv("venv", "--python", python, folder)
    uv("pip", "install", "--python", folder / "bin/python", *requirements)
    return folder / "bin"
