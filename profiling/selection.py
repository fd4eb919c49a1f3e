"""The cases that a command line asks for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import torch

from flash3.profiling.drawn import COUNT, DRAWN, SEED, draw, drawn_case, ticket_of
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


def select(*patterns: str, seed: int = SEED, count: int = COUNT) -> list[Case | CacheCase]:
    """The cases whose name or group matches one of the shell-style patterns. Drawn ones must be named."""
    found = (draw(seed, count) if pattern == DRAWN else _matches(pattern) for pattern in patterns)
    return list(dict.fromkeys(case for cases in found for case in cases))


def _matches(pattern: str) -> list[Case | CacheCase]:
    if ticket := ticket_of(pattern):
        return [drawn_case(ticket)]
    cases = CASES | CACHE_CASES
    found = [case for case in cases.values() if pattern == case.group or fnmatchcase(case.name, pattern)]
    if not found:
        groups = dict.fromkeys([*(case.group for case in cases.values()), *COMPARISONS, DRAWN])
        names = [*groups, *cases, f"{DRAWN}-SEED-INDEX"]
        raise ValueError(f"no case matches {pattern!r}; choose from {', '.join(names)}")
    return found


def jobs_of(cases: Sequence[Case | CacheCase], directions: Sequence[Direction], fp16: bool) -> list[Job]:
    """The cases in these passes and this dtype. Drawn ones come last, and keep their own pass and dtype."""
    fixed = [replace(case, dtype=torch.float16) if fp16 else case for case in cases if case.group != DRAWN]
    jobs = [(case, way) for way in directions for case in fixed if way in case.directions]
    jobs += [(case, way) for case in cases if case.group == DRAWN for way in case.directions]
    if cases and not jobs:
        raise ValueError("deterministic cases need --pass backward; 8bit, decode and serving --pass forward")
    return jobs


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
