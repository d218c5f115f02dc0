"""Says which code a figure was measured on."""

import contextlib
import hashlib
import pathlib
import subprocess

import jaxdeform
from benchmarks.report import pages


def commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    with contextlib.suppress(FileNotFoundError, subprocess.CalledProcessError):
        found = subprocess.run(command, cwd=pages.ROOT, capture_output=True, check=True)
        return found.stdout.decode().strip()
    raise ValueError("git does not know this copy, so name its commit with --commit")


def digest() -> str:
    files = sorted(pathlib.Path(jaxdeform.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
