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


def test_info_names_the_version_the_cache_and_the_paths(monkeypatch, tmp_path):
    monkeypatch.setenv("FLASH3_CACHE_DIR", str(tmp_path))
    output = invoke("info").stdout
    assert str(tmp_path) in output
    assert flash3.__version__ in output
    assert ("Hopper path" in output) == HOPPER


@pytest.mark.large
@pytest.mark.parametrize(
    ("argument", "words"),
    [("--help", ["demo", "info", "bench", "precompile"]), ("info", ["cache"])],
    ids=["help", "info"],
)
def test_help_and_info_load_no_compiler(pytestconfig, argument, words):
    command = [sys.executable, "-X", "importtime", "-m", "flash3", argument]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=True)
    assert all(word in done.stdout for word in words)
    assert not re.search(r"\| +cutlass$", done.stderr, re.MULTILINE)
