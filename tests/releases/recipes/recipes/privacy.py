import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp, mod
from flwr.serverapp import strategy

FIXED = {"noise_multiplier": 0.1, "clipping_norm": 1.0, "num_sampled_clients": 3}
ADAPTIVE = {"noise_multiplier": 0.1, "num_sampled_clients": 3}
KINDS = {
    "server-fixed": ([], strategy.DifferentialPrivacyServerSideFixedClipping, FIXED),
    "client-adaptive": (
        [mod.adaptiveclipping_mod],
        strategy.DifferentialPrivacyClientSideAdaptiveClipping,
        ADAPTIVE,
    ),
    "local": ([mod.LocalDpMod(1.0, 0.1, 1.0, 1e-5)], lambda plain: plain, {}),
}


def kind(context):
    return KINDS[context.run_config["recipe"].split(":")[1]]


def client(context):
    app = ClientApp(mods=kind(context)[0])

    @app.train()
    def train(message, context):
        # Flower draws its noise from NumPy's global generator.
        np.random.seed(context.node_config["partition-id"])
        (weights,) = message.content["arrays"].to_numpy_ndarrays()
        arrays = ArrayRecord([weights * 0.5 + np.random.random(100)])
        content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
        return Message(content, reply_to=message)

    return app


def serve(grid, context):
    np.random.seed(9)
    _, wrap, settings = kind(context)
    plain = strategy.FedAvg(fraction_evaluate=0.0, min_train_nodes=3, min_available_nodes=3)
    result = wrap(plain, **settings).start(grid, ArrayRecord([np.zeros(100)]), num_rounds=2)
    return result.arrays.to_numpy_ndarrays()
