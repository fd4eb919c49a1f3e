"""The cases that a command line asks for."""

from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from flash3.profiling.interfaces import compare_interfaces, direct_cases
from flash3.profiling.models import attention_cases, compare_models
from flash3.profiling.results import INTERFACES, TRANSFORMERS, Comparison
from flash3.profiling.serving.workloads import CACHE_CASES, CacheCase
from flash3.profiling.workloads import CASES, Case, Direction

Job = tuple[Case | CacheCase, Direction]

# These groups run whole, and only when named.
COMPARISONS: dict[str, Callable[[], Iterator[Comparison]]] = {
    INTERFACES: compare_interfaces,
    TRANSFORMERS: compare_models,
}


def underlying_jobs(groups: Sequence[str]) -> list[Job]:
    """Attention of the shapes in these groups. A backward job compiles the forward with an LSE too."""
    shapes = {INTERFACES: direct_cases, TRANSFORMERS: attention_cases}
    return [(case, way) for group in groups for case in shapes[group]() for way in Direction]


def select(*patterns: str) -> list[Case | CacheCase]:
    """The cases whose name or group matches one of the shell-style patterns."""
    cases = CASES | CACHE_CASES
    chosen: list[Case | CacheCase] = []
    for pattern in patterns:
        found = [case for case in cases.values() if pattern == case.group or fnmatchcase(case.name, pattern)]
        if not found:
            groups = dict.fromkeys([*(case.group for case in cases.values()), *COMPARISONS])
            raise ValueError(f"no case matches {pattern!r}; choose from {', '.join([*groups, *cases])}")
        chosen += [case for case in found if case not in chosen]
    return chosen


def parse_shape(text: str) -> Case:
    """A dense case from "B,S,H,D", where H may be "H/Hkv" and D may be "D/Dv"."""
    match [field.strip().split("/") for field in text.split(",")]:
        case [[batch], [length], [_] | [_, _] as heads, [_] | [_, _] as dims]:
            sizes = (batch, length, heads[0], heads[-1], dims[0], dims[-1])
            if all(size.isdecimal() and int(size) > 0 for size in sizes):
                b, s, h, h_kv, d, d_v = map(int, sizes)
                if h % h_kv:
                    raise ValueError(f"{h} query heads do not divide among {h_kv} KV heads")
                return Case(text, "custom", (s,) * b, h, h_kv, d, d_v)
    raise ValueError(f"a shape is B,S,H,D in positive integers, such as 2,8192,32/8,128; got {text!r}")
