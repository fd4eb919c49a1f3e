"""`flash3 profile`, on real exports from an H100 and with a stand-in for ncu. Needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from flash3.profiling import capture, target
from flash3.profiling.workloads import Case
from tests.test_cli import invoke

DATA = Path(__file__).parent / "data"
CAPTURE = DATA / "capture.csv"  # from `flash3 profile d128-s4096 --csv`
SCALED = DATA / "scaled-units.csv"  # in ncu's default units, and without some of the metrics

FAKE_NCU = """#!{python}
import json, os, pathlib, sys
arguments = sys.argv[1:]
if "--import" in arguments:
    print("==WARNING== a remark", pathlib.Path(arguments[1]).read_text(), sep="\\n")
    sys.exit()
pathlib.Path("call.json").write_text(json.dumps([os.environ["FLASH3_LINE_INFO"], *arguments]))
if message := os.environ.get("NCU_SAYS"):
    print(message)
    sys.exit("ERROR" in message)
pathlib.Path(arguments[arguments.index("--export") + 1]).write_text(pathlib.Path("{capture}").read_text())
"""


@pytest.fixture
def ncu(monkeypatch, tmp_path):
    script = tmp_path / "ncu"
    script.write_text(FAKE_NCU.format(python=sys.executable, capture=CAPTURE))
    script.chmod(0o700)
    for name in ("PATH", "CUDA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return script


def test_a_real_capture_is_read():
    (forward,) = (x for x in capture.launches(CAPTURE.read_text()) if x.name.startswith("flash3_forward"))
    assert 100 < forward.us < 10_000
    assert 1e7 < forward.dram_bytes < 1e10
    assert forward.binds == "tensor pipe"
    assert forward.intensity > 1
    assert 0.6 < forward.of_roof <= 1
    assert 0.5 < sum(share for _, share in forward.stalls) < 1


def test_scaled_units_and_thousands_are_converted():
    forward, *_ = run = capture.launches(SCALED.read_text())
    assert [x.name for x in run] == ["flash3_forward"] * 2 + ["flash3_centre", "flash3_quantise"]
    assert forward.us == pytest.approx(526.496)
    assert forward.dram_bytes == pytest.approx(156_225_792)
    assert forward.busy["DRAM"] == pytest.approx(156_225_792 / 526.496e-6 / 3.352e12, rel=1e-3)
    assert [x.binds for x in run[-2:]] == ["latency", "L2"]


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("flash3_forward_bf16_d128_0", "flash3_forward_bf16_d128"),
        ("void pytorch_flash::flash_fwd_kernel<Traits<128, a::b>>(Params)", "flash_fwd_kernel"),
        ("void <unnamed>::softmax_warp_forward<float>(T1 *)", "softmax_warp_forward"),
    ],
)
def test_names_are_shortened(name, short):
    assert capture.short_name(name) == short


def test_a_run_is_kept_shown_and_compared(ncu):
    result = invoke("profile", "llama-8k", "--csv", "new/run.csv", "--compare", str(CAPTURE))
    assert result.exit_code == 0
    assert all(x in result.stdout for x in ("flash3_forward", "Top stalls", "Both runs", "1.000"))
    call = " ".join(json.loads(Path("call.json").read_text()))
    assert call.startswith("1 --profile-from-start off --clock-control none --import-source yes")
    assert call.endswith("-m flash3.profiling.target llama-8k flash3 forward")
    assert Path("new/run.csv").read_text() == CAPTURE.read_text()
    assert invoke("profile", "--load", "llama-8k-flash3-forward.ncu-rep").exit_code == 0


@pytest.mark.parametrize(
    ("says", "message"),
    [
        ("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission", "RestrictProfilingToAdminUsers"),
        ("==ERROR== The application returned an error code (1).", "application returned"),
        ("==WARNING== No kernels were profiled.", "wrote no report"),
    ],
)
def test_a_failure_is_explained_and_spares_the_last_report(ncu, monkeypatch, says, message):
    monkeypatch.setenv("NCU_SAYS", says)
    Path("x.ncu-rep").write_text("old")
    result = invoke("profile", "llama-8k", "--output", "x.ncu-rep")
    assert (result.exit_code, Path("x.ncu-rep").read_text()) == (1, "old")
    assert message in result.stderr


def test_without_ncu_only_a_csv_loads(ncu):
    ncu.unlink()
    assert "Install Nsight Compute" in invoke("profile", "llama-8k").stderr
    assert "flash3_quantise" in invoke("profile", "--load", str(SCALED)).stdout
    Path("other.csv").write_text("a,b\n")
    assert "not the raw page" in invoke("profile", "--load", "other.csv").stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "long",
        "nothing",
        "llama-8k --contender nobody",
        "llama-8k --contender flash3-fp8 --pass backward",
        "llama-8k-deterministic",
        "llama-8k --output x.txt",
    ],
)
def test_bad_arguments_are_refused(ncu, arguments):
    assert invoke("profile", *arguments.split()).exit_code == 2


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_the_target_brackets_its_call(monkeypatch, direction):
    inputs = Case.inputs
    monkeypatch.setattr(Case, "inputs", lambda case: inputs(case, "cpu"))
    monkeypatch.setattr(target, "torch", fake := Mock(spec=torch))
    target.main("1,32,2,16", "flash3", direction)
    steps = [call[0].removeprefix("cuda.") for call in fake.mock_calls][1:]
    assert steps == ["synchronize", "profiler.start", "synchronize", "profiler.stop"]


@pytest.mark.large
def test_line_info_points_into_python_under_its_own_key(pytestconfig):
    pytest.importorskip("cutlass")
    from flash3.hopper import cache
    from flash3.kernels.summary import Summary

    program = (
        "from flash3.hopper import cache, compiler; from flash3.kernels.summary import Summary;"
        "code = compiler.build(Summary());"
        "assert all(x in code for x in (b'.debug_line', b'summary.py', b'\\0flash3_summarise_0\\0'));"
        "print(cache.entry(Summary()).name)"
    )
    environment = os.environ | {"FLASH3_LINE_INFO": "1"}
    name = subprocess.check_output(
        [sys.executable, "-c", program], cwd=pytestconfig.rootpath, env=environment
    )
    assert name.decode().strip() != cache.entry(Summary()).name
