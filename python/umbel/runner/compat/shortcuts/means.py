"""The weighted mean of FedAvg, in both of flwr's APIs.

Each element goes through flwr's operations in flwr's order. But the replies are read where they
lie, and a block at a time, so that the sum stays in the processor's cache.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from .. import flower, on_demand
from . import arrays, npy
from .known import are_known, in_place_of, watch

_BLOCK_BYTES = 256 << 10
# Less is summed in about the time that it takes to start a thread.
_BYTES_PER_THREAD = 16 << 20
# More would wait for each other, and for the memory.
_MOST_THREADS = 8


class _Term(NamedTuple):
    data: npy.Buffer
    values: Any
    factor: Any


def _terms(buffers: Sequence[npy.Buffer], factors: Sequence[Any]) -> list[_Term] | None:
    """`None` unless all are plain arrays of one type and shape, in this machine's byte order."""
    views = list(map(npy.view, buffers))
    forms = {None if each is None else (each.dtype, each.shape) for each in views}
    is_uniform = len(forms) == 1 and None not in forms and views[0].dtype.isnative
    return list(map(_Term, buffers, views, factors)) if is_uniform else None


def _add_up(total: Any, terms: list[_Term], part: slice | None) -> None:
    """`part` is of the flattened arrays. An array that is taken whole keeps its shape, on which
    NumPy 1 bases the type of a product."""
    total = total if part is None else total.reshape(-1)[part]
    product, multiply, add = np.empty_like(total), np.multiply, np.add
    for place, (data, whole, factor) in enumerate(terms):
        values = whole if part is None else whole.reshape(-1)[part]
        if place:
            add(total, multiply(values, factor, product), total)
        else:
            multiply(values, factor, total)
        npy.release(data, values)


def _fill(totals: list[Any], sums: list[list[_Term]]) -> None:
    jobs: list[tuple[Any, list[_Term], slice | None]] = []
    for total, terms in zip(totals, sums):
        step = _BLOCK_BYTES // total.itemsize
        parts = [slice(start, start + step) for start in range(0, total.size, step)]
        jobs += [(total, terms, part if len(parts) > 1 else None) for part in parts]
    work = sum(total.nbytes * len(terms) for total, terms in zip(totals, sums))
    count = min(len(os.sched_getaffinity(0)), _MOST_THREADS, 1 + work // _BYTES_PER_THREAD)
    waiting, on_errors = iter(jobs), np.geterr()

    def take_jobs() -> None:
        with np.errstate(**on_errors):
            for job in waiting:
                _add_up(*job)

    with ThreadPoolExecutor(_MOST_THREADS) as threads:
        helpers = [threads.submit(take_jobs) for _ in range(count - 1)]
        take_jobs()
    for helper in helpers:
        helper.result()


def _mean_of_records(records: Any, weighted_by: str) -> flower.ArrayRecord | None:
    if type(records) is not list or {type(each) for each in records} != {flower.RecordDict}:
        return None
    metrics = [
        [it for it in each.values() if isinstance(it, flower.MetricRecord)] for each in records
    ]
    weights: list[Any] = [own[0].get(weighted_by) if own else None for own in metrics]
    if not all(type(weight) in (int, float) and weight >= 0 for weight in weights):
        return None
    if not 0 < (all_weight := sum(weights)) < float("inf"):
        return None
    by_key: dict[str, tuple[list[npy.Buffer], list[float]]] = {}
    for content, weight in zip(records, weights):
        for record in content.values():
            for key, array in record.items() if isinstance(record, flower.ArrayRecord) else ():
                if type(array) is not flower.Array or array.stype != arrays.NUMPY:
                    return None
                if "numpy" in vars(array):
                    return None
                buffers, factors = by_key.get(key) or by_key.setdefault(key, ([], []))
                buffers.append(arrays.data_of(array))
                factors.append(weight / all_weight)
    sums = list(filter(None, (_terms(*each) for each in by_key.values())))
    if len(sums) < len(by_key):
        return None
    forms = []
    for (_, values, factor), *_ in sums:
        sample = np.zeros((1,) * values.ndim, values.dtype)
        forms.append((values.shape, (sample * factor).dtype))
    blanks = [npy.Blank(*form) for form in forms]
    _fill([blank.values for blank in blanks], sums)
    mean = flower.ArrayRecord()
    for key, (shape, dtype), blank in zip(by_key, forms, blanks):
        mean[key] = arrays.make(arrays.name_of(dtype), shape, arrays.NUMPY, blank.finish())
    return mean


def _mean_of_results(results: Any) -> list[Any] | None:
    if type(results) is not list:
        return None
    counts = [result.num_examples for _, result in results]
    models = [arrays.tensors_of(result.parameters) for _, result in results]
    if len(set(map(len, models))) != 1 or not all(type(count) is int for count in counts):
        return None
    if min(counts) < 0 or not (examples := sum(counts)):
        return None
    factors, sums = list(np.asarray([count / examples for count in counts])), []
    for layer in zip(*models):
        if not (terms := _terms(layer, factors)):
            return None
        # flwr keeps each layer's type, so a layer of integers gets factors that are integers.
        if (dtype := terms[0].values.dtype).kind not in "fc":
            terms = [term._replace(factor=np.array(term.factor, dtype)) for term in terms]
        sums.append(terms)
    totals = [np.empty(terms[0].values.shape, terms[0].values.dtype) for terms in sums]
    _fill(totals, sums)
    return totals


def _install_for_records() -> None:
    stock = on_demand.strategy_utils.aggregate_arrayrecords
    if not are_known(stock):
        return

    @in_place_of(stock)
    def aggregate_arrayrecords(records: Any, weighting_metric_name: str) -> Any:
        is_usual = arrays.are_read_as_usual()
        mean = _mean_of_records(records, weighting_metric_name) if is_usual else None
        return stock(records, weighting_metric_name) if mean is None else mean


def _install_for_results() -> None:
    stock = on_demand.aggregation.aggregate_inplace
    if not are_known(stock):
        return
    is_untouched = watch(on_demand.aggregation, "parameters_to_ndarrays")

    @in_place_of(stock)
    def aggregate_inplace(results: Any) -> Any:
        is_usual = arrays.are_read_as_usual() and is_untouched()
        mean = _mean_of_results(results) if is_usual else None
        return stock(results) if mean is None else mean


def install() -> None:
    """Comes after `arrays.install`."""
    for step in (_install_for_records, _install_for_results):
        with contextlib.suppress(AttributeError, ImportError, KeyError):
            step()
