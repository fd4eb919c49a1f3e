"""The figures that sum up the cases on a KV cache."""

from collections.abc import Iterator, Sequence

from flash3.profiling.results import Result
from flash3.profiling.serving.workloads import (
    CACHE_CASES,
    DECODE,
    LATENT_DECODES,
    PAGED_PREFILL,
    READ_BANDWIDTH,
    SHORT_DECODES,
    SINGLE_SLOT_PAGES,
    CacheCase,
)
from flash3.profiling.sheet import Sheet, mean_cell

_WIDE = [case for case in CACHE_CASES.values() if case.group == DECODE and not case.e4m3]
_E4M3 = [case for case in CACHE_CASES.values() if case.group == DECODE and case.e4m3]


def serving_summary(results: Sequence[Result]) -> Iterator[Sheet]:
    found = {result.case: result for result in results if result.read_bytes}
    if rows := [*_decode_rows(found), *_serving_rows(found)]:
        note = "A ratio is the fastest peer's time over flash3's, unless the row names another rival."
        yield Sheet("Serving, in sum", ["Figure", "Value", "Cases"], rows, [note])


def bandwidth_share(result: Result) -> str:
    return f"{result.read_rate('flash3') / READ_BANDWIDTH:.1%}" if "flash3" in result.times else "-"


def _decode_rows(found: dict[str, Result]) -> Iterator[list[str]]:
    sets: dict[str, tuple[str, Sequence[CacheCase]]] = {
        "16-bit cases": ("flash3", _WIDE),
        "B1 S1024 and B1 S8192": ("flash3", SHORT_DECODES),
        "e4m3 cases, 16-bit queries": ("flash3", _E4M3),
        "e4m3 cases, e4m3 queries": ("flash3-e4m3", _E4M3),
    }
    every: dict[str, float | None] = {}
    for label, (form, cases) in sets.items():
        results = [found[case.name] for case in cases if case.name in found]
        ratios = {f"{each.case} ({form})": each.ratio_of(form, each.peers) for each in results}
        if ratios:
            yield [f"Decode, {label}", mean_cell(list(ratios.values())), f"{len(ratios)} of {len(cases)}"]
        every |= ratios
    if every:
        worst = min(every, key=lambda name: every[name] or 0)  # one without a ratio is not passed over
        yield ["Decode, worst case", mean_cell([every[worst]]), worst]


def _serving_rows(found: dict[str, Result]) -> Iterator[list[str]]:
    if result := found.get(SINGLE_SLOT_PAGES.name):
        yield ["Page size 1, share of read bandwidth", bandwidth_share(result), result.case]
    for case in LATENT_DECODES:
        if result := found.get(case.name):
            ratio = result.ratio_of("flash3", [name for name in result.peers if name.startswith("fa3")])
            yield [f"MLA decode, {case.heads} heads, ratio to FA3", mean_cell([ratio]), result.case]
    if result := found.get(PAGED_PREFILL.name):
        ratio = result.ratio_of("flash3", ["flash3-contiguous"])
        yield ["Paged prefill, ratio to flash3's contiguous call", mean_cell([ratio]), result.case]
