"""Runs the lithify binary that is named by the first argument."""

import subprocess
import sys


def lithify(*args: str, stdin: str = "") -> str:
    """Returns the command's stdout, and fails if the command does."""
    return subprocess.run(
        [sys.argv[1], *args],
        input=stdin,
        stdout=subprocess.PIPE,
        encoding="utf-8",
        check=True,
    ).stdout
