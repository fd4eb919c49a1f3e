"""Runs the contenders on one cache case, each in a CUDA graph whose calls take the caches in turn."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from flash3.profiling.check import TOLERANCE, TOLERANCE_8BIT
from flash3.profiling.contest import judge, refusal
from flash3.profiling.peers import Attend
from flash3.profiling.results import Result, Run
from flash3.profiling.serving.check import CacheReference
from flash3.profiling.serving.graph import Graph, capture
from flash3.profiling.serving.peers import FORMS, cache_entrants
from flash3.profiling.serving.workloads import CacheCase, CacheInputs
from flash3.profiling.timing import time_interleaved, with_peak_memory
from flash3.profiling.workloads import Direction

MIN_CALLS = 8  # in a graph, so that the gap between two replays counts for little


def cache_contest(case: CacheCase, names: Sequence[str]) -> Result:
    """Times every form of the named contenders side by side."""
    inputs, forms = case.inputs(), cache_entrants(names, case)
    calls: dict[str, Attend] = {}
    runs: dict[str, Run] = {}
    for form in forms:
        try:
            calls[form] = FORMS[form].build(case, inputs)
        except Exception as error:  # each peer refuses in its own way
            runs[form] = refusal(error)
    runs |= race(case, inputs, calls)
    runs = {form: runs[form] for form in forms}
    work = (case.flops(), case.floor_us())
    return Result(case.name, case.group, case.shape, Direction.FORWARD, *work, runs, case.read_bytes())


def race(case: CacheCase, inputs: CacheInputs, calls: Mapping[str, Attend]) -> dict[str, Run]:
    """Times functions of (q, k_cache, v_cache). One that raises or is wrong gets a note and no time."""
    reference = CacheReference(case, inputs)
    tolerance = TOLERANCE_8BIT if case.e4m3 else TOLERANCE
    torch.cuda.empty_cache()  # earlier graphs' memory, which cannot be reclaimed during a capture
    graphs: dict[str, Graph] = {}
    runs: dict[str, Run] = {}
    for name, attend in calls.items():
        try:
            graph, peak_bytes = _rehearse(attend, inputs)
            runs[name] = judge(Run(peak_bytes=peak_bytes), reference.error(*graph.outputs), tolerance)
            if not runs[name].wrong:
                graphs[name] = graph
        except Exception as error:
            runs[name] = refusal(error)
    for name, us in time_interleaved({name: graph.replay for name, graph in graphs.items()}).items():
        outputs = graphs[name].outputs
        runs[name] = judge(replace(runs[name], us=us / len(outputs)), reference.error(*outputs), tolerance)
    return runs


def _rehearse(attend: Attend, inputs: CacheInputs) -> tuple[Graph, int]:
    """The graph, whose outputs hold only what its second replay wrote, and the peak memory of one call."""
    attend(inputs.q, *inputs.caches[0])  # may compile
    _, peak_bytes = with_peak_memory(lambda: attend(inputs.q, *inputs.caches[0]))
    turns = inputs.caches * math.ceil(MIN_CALLS / len(inputs.caches))
    graph = capture(lambda: [attend(inputs.q, k, v) for k, v in turns])
    graph.replay()
    for out in graph.outputs:
        out.fill_(math.nan)
    graph.replay()
    return graph, peak_bytes
