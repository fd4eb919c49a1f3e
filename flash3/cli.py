"""The `flash3` command."""

import platform
from importlib.metadata import distributions

import torch
import typer

import flash3
from flash3.demo import demo, show
from flash3.dispatch import is_hopper
from flash3.hopper import store
from flash3.hopper.precompile import precompile
from flash3.profiling.ablate import ablate
from flash3.profiling.accuracy import accuracy
from flash3.profiling.bench import bench
from flash3.profiling.profile import profile
from flash3.profiling.trace import trace
from flash3.profiling.traffic.command import io
from flash3.profiling.tune import tune

app = typer.Typer(
    help=flash3.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)


def info() -> None:
    """Show versions, the cache directory, devices, and the path that each device takes."""
    facts = {"flash3": flash3.__version__, "Python": platform.python_version(), "torch": torch.__version__}
    for name in ("nvidia-cutlass-dsl", "apache-tvm-ffi", "cuda-bindings"):
        facts[name] = next((found.version for found in distributions(name=name)), "not installed")
    facts["cache"] = str(store.directory())
    facts["cpu"] = "portable path"
    for index in range(torch.cuda.device_count()):
        device, card = torch.device("cuda", index), torch.cuda.get_device_properties(index)
        path = "Hopper path for float16, bfloat16 and e4m3" if is_hopper(device) else "portable path"
        facts[str(device)] = (
            f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory >> 30} GiB: {path}"
        )
    show(facts)


for command in (demo, info, bench, profile, trace, ablate, io, tune, accuracy, precompile):
    app.command()(command)
