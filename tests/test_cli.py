"""The command line."""

import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import flash3
from flash3.cli import app
from tests.cases import HOPPER


def invoke(*arguments):
    return CliRunner().invoke(app, arguments, env={"COLUMNS": "200"}, catch_exceptions=False)


def test_demo_reports_path_error_speed_and_memory():
    result = invoke("demo", "--seqlen", "300")
    assert result.exit_code == 0
    assert ("Hopper path" if HOPPER else "Portable path") in result.stdout
    assert 0 < float(re.search(r"Error +(\S+)", result.stdout)[1]) < 0.02
    assert float(re.search(r"Speed +(\S+) ms", result.stdout)[1]) > 0
    assert float(re.search(r"Memory +(\S+) MiB", result.stdout)[1]) > 0


def test_demo_refuses_an_empty_sequence():
    assert invoke("demo", "--seqlen", "0").exit_code == 2


def test_info_names_the_version_and_the_paths():
    output = invoke("info").stdout
    assert flash3.__version__ in output
    assert ("Hopper path" in output) == HOPPER


@pytest.mark.large
def test_help_lists_the_commands_and_loads_no_compiler(pytestconfig):
    command = [sys.executable, "-X", "importtime", "-m", "flash3", "--help"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in ("demo", "info", "bench"))
    assert not re.search(r"\| +cutlass$", done.stderr, re.MULTILINE)
