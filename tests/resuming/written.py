"""A small app whose parts a test fills in. Its first attempt dies in the evaluation of round 4."""

from textwrap import dedent, indent

from harness import Exit, write_app

_CLIENT = """
{module}

@client.train()
def train(message, context):
    number, place = message.content["config"]["server-round"], context.node_config["partition-id"]
    weights, metrics = message.content["arrays"].to_numpy_ndarrays()[0], {{"num-examples": 1}}
{train}
    content = RecordDict({{"arrays": ArrayRecord([weights]), "metrics": MetricRecord(metrics)}})
    return Message(content, reply_to=message)
"""
_SERVER = """
from flwr.serverapp.strategy import *
{module}

@server.main()
def main(grid, context):
    is_first = os.environ["UMBEL_ATTEMPT"] == "1"
    afford_every_checkpoint()
    strategy, config, timeout = FedAvg(fraction_evaluate=0), ConfigRecord(), 3600
{before}

    def evaluate(number, arrays):
        weights = arrays.to_numpy_ndarrays()[0]
{during}
        if number == 4 and is_first:
            os.kill(os.getpid(), 9)

    arrays = ArrayRecord([np.zeros({size})])
    result = strategy.start(grid, arrays, 6, timeout, config, evaluate_fn=evaluate)
    report(model=result.arrays.to_numpy_ndarrays()[0].tolist())
"""


def _at(depth, text):
    return indent(dedent(text), "    " * depth)


def app(sandbox, *, train="weights += 1", client="", server="", before="", during="", size=1):
    """`client` and `server` go at the top of their modules."""
    parts = {"before": _at(1, before), "during": _at(2, during), "size": size}
    return write_app(
        sandbox,
        _CLIENT.format(module=_at(0, client), train=_at(1, train)),
        _SERVER.format(module=_at(0, server), **parts),
    )


def killed(cluster, *flags, **parts):
    run = cluster.umbel.json("run", app(cluster.sandbox, **parts), *flags)["id"]
    return cluster.umbel.wait(run, Exit.FAILED)
