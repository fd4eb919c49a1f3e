"""The disk cache of kernels, and the command that fills it. Needs no GPU."""

import errno
import multiprocessing
import os
import stat
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

pytest.importorskip("cutlass", reason="the compiler runs only on Linux")

from flash3.hopper import cache, compiler, stand_ins, store, tiling
from flash3.hopper.catalogue import kernels_for
from flash3.kernels.config import Tiling, Variant
from flash3.kernels.forward.kernel import Forward
from tests.test_cli import invoke

VARIANT = Variant("bf16", 64, 64)
KERNEL = Forward(VARIANT, Tiling())
CODE = bytes(range(256)) * 4096


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("FLASH3_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def build(monkeypatch):
    monkeypatch.setattr(compiler, "build", Mock(return_value=CODE))
    return compiler.build


@pytest.fixture(params=["under a file", "read-only", "full"])
def _unwritable(request, monkeypatch, folder):
    """Root ignores permissions, so the disk's refusals are stubbed."""
    if request.param == "under a file":
        folder.touch()
        monkeypatch.setenv("FLASH3_CACHE_DIR", str(folder / "below"))
    elif request.param == "read-only":
        folder.mkdir()
        monkeypatch.setattr(os, "mkdir", Mock(side_effect=OSError(errno.EROFS, "Read-only file system")))
    else:
        monkeypatch.setattr(Path, "write_bytes", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))


def test_a_hit_does_not_compile(build):
    assert cache.object_code(KERNEL) == cache.object_code(replace(KERNEL)) == CODE
    assert build.call_count == 1


def race(folder, barrier):
    def build(kernel):
        barrier.wait(timeout=120)  # so all have missed, and all write at once
        return CODE

    os.environ["FLASH3_CACHE_DIR"], compiler.build = str(folder), build
    return cache.object_code(KERNEL) == CODE and all(cache.holds(KERNEL) for _ in range(50))


@pytest.mark.large
def test_racing_processes_leave_one_whole_entry(folder):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with context.Manager() as manager, ProcessPoolExecutor(8, context) as pool:
        assert all(pool.map(race, [folder] * 8, [manager.Barrier(8)] * 8))
    assert list(folder.iterdir()) == [cache.entry(KERNEL)]
    assert store.read(cache.entry(KERNEL)) == CODE


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: b"", id="empty"),
        pytest.param(lambda data: data[: len(data) // 2], id="truncated"),
        pytest.param(lambda data: bytes([data[0] ^ 1]) + data[1:], id="flipped code"),
        pytest.param(lambda data: data[:-1] + bytes([data[-1] ^ 1]), id="flipped digest"),
    ],
)
def test_a_damaged_entry_is_rebuilt(build, damage):
    path = cache.entry(KERNEL)
    store.write(path, CODE)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.object_code(KERNEL) == store.read(path) == CODE
    assert build.call_count == 1


@pytest.mark.parametrize(("mode", "trusted"), [("644", True), ("444", True), ("620", False), ("602", False)])
def test_an_entry_that_others_can_write_is_replaced(build, mode, trusted):
    path = cache.entry(KERNEL)
    store.write(path, b"found")
    path.chmod(int(mode, 8))
    assert cache.object_code(KERNEL) == store.read(path) == (b"found" if trusted else CODE)


@pytest.mark.parametrize(("owner", "trusted"), [(0, True), (1000, True), (1001, False)])
def test_only_the_user_and_root_are_trusted(monkeypatch, owner, trusted):
    store.write(cache.entry(KERNEL), CODE)
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: 1000)
        patch.setattr(os, "fstat", lambda _: Mock(st_uid=owner, st_mode=0o644))
        assert cache.holds(KERNEL) == trusted


def test_the_cache_is_private_under_any_umask(build, folder):
    umask = os.umask(0)
    try:
        cache.object_code(KERNEL)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert stat.S_IMODE(cache.entry(KERNEL).stat().st_mode) == 0o600


@pytest.mark.usefixtures("_unwritable")
def test_an_unwritable_cache_still_gives_code(build, folder):
    assert cache.object_code(KERNEL) == CODE
    assert not list(folder.glob("*"))


@pytest.mark.usefixtures("_unwritable")
def test_adding_to_an_unwritable_cache_raises(build):
    with pytest.raises(OSError, match="Errno"):
        cache.add(KERNEL)


def test_the_directory_follows_the_environment(monkeypatch, folder):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert store.directory() == folder
    monkeypatch.delenv("FLASH3_CACHE_DIR")
    assert store.directory() == Path("/xdg/flash3")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert store.directory() == Path("/home/someone/.cache/flash3")


def test_the_key_differs_by_dtype_dims_and_tiling():
    variants = [Variant("f16", 64, 64), Variant("bf16", 80, 64), Variant("bf16", 64, 80)]
    kernels = [KERNEL, Forward(VARIANT, Tiling(stages=3)), *(Forward(x, Tiling()) for x in variants)]
    kernels += kernels_for([stand_ins.attention(torch.bfloat16, 64, 64)], forward=False)
    assert len(set(map(cache.entry, kernels))) == len(kernels)


def test_the_key_differs_by_toolchain(monkeypatch):
    before = cache.entry(KERNEL)
    monkeypatch.setattr(compiler, "TOOLCHAIN", "another")
    assert cache.entry(KERNEL) != before


@pytest.mark.parametrize("release", ["12.9", "13.2", "unknown"])
def test_an_old_ptxas_is_refused(release):
    with pytest.raises(RuntimeError, match=f"{release}.*driver 580"):
        compiler.check_ptxas(f"Cuda compilation tools, release {release}, V".encode())


@pytest.mark.parametrize("release", ["13.3", "13.10", "14.0"])
def test_a_new_ptxas_is_accepted(release):
    compiler.check_ptxas(f"Cuda compilation tools, release {release}, V".encode())


@pytest.mark.large
def test_precompile_fills_the_cache_once(build, folder):
    """Only this process has the stub, so the workers really compile."""
    arguments = ("precompile", "--dim", "50/32", "--dtype", "fp16", "--pass", "forward", "--workers", "2")
    variant = Variant("f16", 64, 32)
    kernels = {Forward(variant, tiling.forward_tiling(variant, sliding)) for sliding in (False, True)}
    assert invoke(*arguments).stdout == f"{folder}: {len(kernels)} built, 0 already present\n"
    written = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    assert written.keys() == set(map(cache.entry, kernels))
    assert all(cache.object_code(kernel).startswith(b"\x7fELF") for kernel in kernels)
    assert not build.called

    assert invoke(*arguments).stdout == f"{folder}: 0 built, {len(kernels)} already present\n"
    assert written == {path: path.stat().st_mtime_ns for path in folder.iterdir()}


def test_precompile_counts_each_kernel_of_both_dtypes_and_passes_once(build):
    kernels = kernels_for(stand_ins.attention(dtype, 64, 64) for dtype in (torch.bfloat16, torch.float16))
    assert {type(kernel).__name__ for kernel in kernels} >= {"Forward", "Backward"}
    for kernel in kernels:
        cache.add(kernel)
    assert f"0 built, {len(kernels)} already" in invoke("precompile", "--dim", "64", "--dim", "60/64").stdout


@pytest.mark.parametrize("dim", ["0", "-8", "257", "64/0", "64/300", "64/", "64/64/64", "64,128", "big", ""])
def test_precompile_refuses_a_bad_dim(folder, dim):
    result = invoke("precompile", "--dim", "64", "--dim", dim)
    assert result.exit_code == 2
    assert "head dim" in result.stderr
    assert not folder.exists()


@pytest.mark.parametrize("_unwritable", ["under a file", "read-only"], indirect=True)
@pytest.mark.usefixtures("_unwritable")
def test_precompile_refuses_an_unwritable_cache():
    result = invoke("precompile")
    assert result.exit_code == 1
    assert f"Cannot fill {store.directory()}" in result.stderr
