"""Drives Nsight Compute's command line."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

SUFFIX = ".ncu-rep"
SOURCE_SECTIONS = ("LaunchStats", "WarpStateStats", "SourceCounters")
NO_PERMISSION = (
    "The driver does not let this user read the GPU's performance counters (ERR_NVGPUCTRPERM). Run as root, "
    "in a container with --cap-add SYS_ADMIN, or have an administrator load the nvidia module with "
    "NVreg_RestrictProfilingToAdminUsers=0."
)


class NsightError(Exception):
    """ncu is missing, or failed. The message is for the user."""


def executable() -> str:
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    if found := shutil.which("ncu") or shutil.which("ncu", path=toolkit):
        return found
    raise NsightError(
        f"ncu is neither on PATH nor in {toolkit}. Install Nsight Compute, which comes with the CUDA toolkit."
    )


def record(command: Sequence[str], report: Path, metrics: Sequence[str], source: bool = False) -> None:
    """Profiles the kernels that the command launches between cudaProfilerStart and cudaProfilerStop.

    `source` adds the sections that trace stalls to lines of Python, for which ncu replays each kernel.
    """
    draft = report.with_stem(f"{report.stem}-draft")  # so that an older report cannot pass for this one
    options = ["--profile-from-start", "off", "--clock-control", "none"]
    if source:
        options += ["--import-source", "yes"]
        options += [word for section in SOURCE_SECTIONS for word in ("--section", section)]
    options += ["--metrics", ",".join(metrics), "--force-overwrite", "--export", str(draft)]
    draft.unlink(missing_ok=True)
    try:
        output = _ncu([*options, *command], {"FLASH3_LINE_INFO": "1"} if source else {})
        if not draft.exists():
            raise NsightError(f"ncu wrote no report:\n{output}")
        draft.replace(report)
    finally:
        draft.unlink(missing_ok=True)


def export(report: Path) -> str:
    """A report's raw page as CSV. A CSV file is taken as it is, and needs no ncu."""
    if report.suffix == ".csv":
        return report.read_text(encoding="utf-8")
    return _ncu(["--import", str(report), "--page", "raw", "--csv", "--print-units", "base"], {"LC_ALL": "C"})


def _ncu(arguments: Sequence[str], variables: Mapping[str, str]) -> str:
    command, environment = [executable(), *arguments], {**os.environ, **variables}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    output = done.stdout + done.stderr
    if "ERR_NVGPUCTRPERM" in output:
        raise NsightError(NO_PERMISSION)
    if done.returncode:
        raise NsightError(f"ncu failed with status {done.returncode}:\n{output[-4000:].strip()}")
    return done.stdout
