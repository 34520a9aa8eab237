"""Compares the runner's shortcuts with flwr's own functions. It runs in a release's environment,
which has no pytest: `python shortcut_checks.py NAME` calls the function of that name."""

import copy
import dataclasses
import itertools
import pickle
import random
import sys
import warnings
from types import SimpleNamespace

import flwr.common
import numpy as np
from flwr.common import Array, ArrayRecord, MetricRecord, Parameters, RecordDict
from flwr.server.strategy import aggregate
from umbel.runner.channel.grid import RunnerGrid
from umbel.runner.compat import on_demand
from umbel.runner.compat.shortcuts import arrays, batches, means, records

TYPES = ["?", "i1", "u1", ">i2", "i4", "i8", "u8", "f2", "f4", ">f4", "f8", "c8"]
OTHER_TYPES = ["S3", "U2", "M8[s]", "i4,f8"]
SHAPES = [(), (0,), (1,), (5,), (1, 4), (3, 2), (2, 0, 3), (2, 3, 4), (70, 1001)]
ORDERS = [lambda a: a, lambda a: a.T, lambda a: a[::-1] if a.ndim else a]


def install():
    for shortcuts in (arrays, records, means):
        shortcuts.install()


def facts(values):
    if isinstance(values, Array):
        return values.dtype, values.shape, values.stype, values.data
    flags = values.flags
    order = flags.c_contiguous, flags.f_contiguous, flags.writeable
    return type(values), values.dtype, values.shape, values.tobytes(), order


def numbers(chance, kind, shape):
    values = np.asarray(chance.normal(size=shape) * 50)
    if np.dtype(kind).kind in "fc" and values.size > 4:
        values.flat[:4] = np.nan, np.inf, -0.0, 1e-42
    return values.astype(kind)


def stored(array):
    """As it is when it has arrived in a large payload."""
    return arrays.make(array.dtype, array.shape, array.stype, memoryview(array.data))


def codec():
    chance, samples = np.random.default_rng(0), []
    for kind, shape, order in itertools.product(TYPES + OTHER_TYPES, SHAPES, ORDERS):
        samples.append(order(np.asarray(chance.integers(9, size=shape)).astype(kind)))

    def outcomes():
        for values in samples:
            array, data = Array(values), flwr.common.ndarray_to_bytes(values)
            loaded = array.numpy(), stored(array).numpy(), flwr.common.bytes_to_ndarray(data)
            yield facts(array), data, *map(facts, loaded)

    expected = list(outcomes())
    install()
    assert list(outcomes()) == expected

    called = set()
    sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name))
    data = flwr.common.ndarray_to_bytes(stored(Array(np.ones(5, "f4"))).numpy())
    sys.setprofile(None)
    assert called.isdisjoint({"read_array", "write_array"})
    assert outcome(flwr.common.bytes_to_ndarray, data[:-1]) is ValueError


def outcome(function, *args):
    try:
        result = function(*args)
    except Exception as error:
        return type(error)
    if isinstance(result, ArrayRecord):
        return [(key, facts(array)) for key, array in result.items()]
    return list(map(facts, result))


def rounds():
    """The weight and the layers of each reply."""
    choice, chance = random.Random(0), np.random.default_rng(0)
    weights = [lambda: choice.randrange(1000), lambda: choice.randrange(2), choice.random]
    for kind, shape, order in itertools.product(TYPES, SHAPES, ORDERS[:2]):
        weigh, replies = choice.choice(weights), []
        for _ in range(choice.randint(1, 4)):
            # Now and then a reply is unlike the others.
            own_kind = kind if choice.random() < 0.95 else choice.choice(TYPES)
            own_shape = shape if choice.random() < 0.95 else choice.choice(SHAPES)
            layers = [order(numbers(chance, own_kind, own_shape)), numbers(chance, "f4", (3,))]
            replies.append((weigh(), layers[: 2 if choice.random() < 0.95 else 1]))
        yield replies
    # So much takes several threads.
    yield [(7 + node, [numbers(chance, "f4", (1_100_003,))]) for node in range(5)]


def mean_of_records(replies, keep=lambda array: array):
    contents = []
    for weight, layers in replies:
        record = ArrayRecord()
        for place, layer in enumerate(layers):
            record[f"layer {place}"] = keep(Array(layer))
        contents.append(RecordDict({"a": record, "m": MetricRecord({"n": weight})}))
    return on_demand.strategy_utils.aggregate_arrayrecords(contents, "n")


def mean_of_results(replies, keep=lambda array: array):
    results = []
    for weight, layers in replies:
        record = ArrayRecord()
        for place, layer in enumerate(layers):
            record[str(place)] = keep(Array(layer))
        module = sys.modules[on_demand.arrayrecord_to_parameters.__module__]
        parameters = module.arrayrecord_to_parameters(record, keep_input=False)
        assert not record
        results.append((None, SimpleNamespace(num_examples=weight, parameters=parameters)))
    return aggregate.aggregate_inplace(results)


MEANS = [mean_of_results, *[mean_of_records] * on_demand.has_message_strategies()]


def weighted_means():
    warnings.simplefilter("ignore")
    cases = list(itertools.product(MEANS, rounds()))
    expected = [outcome(*case) for case in cases]
    assert sum(isinstance(each, list) for each in expected) > 0.8 * len(cases)
    install()
    for case, stock in zip(cases, expected, strict=True):
        assert outcome(*case) == outcome(*case, stored) == stock, case

    added, means._add_up = [], lambda *job: added.append(job)
    for count, mean in enumerate(MEANS, 1):
        mean([(1, [np.ones(3)])] * 2)
        assert len(added) == count


def stored_bytes():
    install()
    usual = Array(np.arange(4.0))
    for change in (copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))):
        assert type(vars(array := stored(usual))["data"]) is memoryview
        assert facts(change(array)) == facts(usual)
    assert stored(usual) == usual
    assert type(dataclasses.asdict(stored(usual))["data"]) is bytes
    (array := stored(usual)).data = Array(np.ones(4)).data
    assert array.numpy().tolist() == [1] * 4

    for one, other in ((stored(usual), array), (Array(np.ones(4)), stored(usual))):
        vars(one).update(vars(other))
        assert one.numpy().tolist() == other.numpy().tolist()

    def parameters():
        (record := ArrayRecord())["0"] = stored(usual)
        module = sys.modules[on_demand.arrayrecord_to_parameters.__module__]
        return module.arrayrecord_to_parameters(record, keep_input=True)

    assert type(vars(parameters())["tensors"][0]) is memoryview
    assert Parameters(**vars(parameters())).tensors == [usual.data]
    assert pickle.loads(pickle.dumps(parameters())) == Parameters([usual.data], usual.stype)
    (changed := parameters()).tensors[0] = array.data
    assert flwr.common.parameters_to_ndarrays(changed)[0].tolist() == [1] * 4


def replaced_by_the_app():
    install()
    replies = [(1, [np.ones(2)]), (3, [np.ones(2)])]
    module, numpy = sys.modules[flwr.common.ndarray_to_bytes.__module__], Array.numpy
    load, module.bytes_to_ndarray = module.bytes_to_ndarray, lambda data: 2 * load(data)
    assert mean_of_results(replies, stored)[0].tolist() == [2, 2]
    module.bytes_to_ndarray, Array.numpy = load, lambda array: 3 * numpy(array)
    if mean_of_records in MEANS:
        assert numpy(mean_of_records(replies, stored)["layer 0"]).tolist() == [3, 3]
    Array.numpy, save = numpy, np.save
    np.save = lambda file, values, **options: save(file, values.astype("f2"), **options)
    assert Array(np.ones(2)).numpy().dtype == "f2"


def edited_in_flwr():
    def aggregate_inplace(_results):
        return "edited"

    aggregate_inplace.__qualname__ = "aggregate_inplace"
    aggregate.aggregate_inplace, stock = aggregate_inplace, on_demand.server_module.fit_clients
    install()
    batches.install(object.__new__(RunnerGrid))
    assert mean_of_results([(1, [np.ones(2)])]) == "edited"
    assert on_demand.server_module.fit_clients is not stock


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("passed")
