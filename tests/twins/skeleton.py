"""The text around the habits of an app. A line `<slot>` takes what the habits have for the slot.

Every figure goes into the next round's config or into the aggregate, and so into the model.
"""

SERVER = """
from . import kills

<module>
def nudge(figures):
    return 0.01 * sum(math.sin(each) for each in figures.values())

<classes>
<entry>
"""

MAIN = """
app = ServerApp()

@app.main()
def main(grid, context):
    <body>
    kills.pass_by(context, 'after')
    <finish>
    <end>
"""

SERVER_FN = """
def server_fn(context):
    <body>

app = ServerApp(server_fn=server_fn)
"""

BODY = """
kills.begin(context)
<draw>
<seed>
output = Path(os.environ['UMBEL_RUN_DIR'])
config = CONFIG_TYPE({'lr': 0.5, 'nudge': 0.0, 'training': 1})
hooks, summary = {}, {}
<setup>
weights = np.random.normal(size=4)

def evaluate(number, weights):
    <declarations>
    figures = {'loss': float(np.square(weights - 1).sum())}
    <evaluate>
    figures.update({name: hook(number, weights) for name, hook in hooks.items()})
    config['nudge'] = nudge(figures)
    <record>
    kills.pass_by(context, f"callback-{config['training']}-{number}")
    <last_round>
    return figures

def average_metrics(rows):
    kills.pass_by(context, f"aggregation-{rows[0]['training']}-{rows[0]['number']}")
    return {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}

<strategy>
<train>
"""

FINISH = """
<after>
summary['model'] = weights.tolist()
(output / 'summary.json').write_text(json.dumps(summary))
"""

# A `server_fn` app has no code after its training.
LAST_ROUND = """
if number == ROUNDS:
    <finish>
"""

STRATEGY = {
    "messages": """
def evaluate_fn(number, arrays):
    return MetricRecord(evaluate(number, arrays['0'].numpy()))

def make_strategy():
    options = dict(
        fraction_train=SAMPLED / 3, min_train_nodes=SAMPLED, min_available_nodes=3,
        fraction_evaluate=EVALUATING / 3, min_evaluate_nodes=EVALUATING,
        train_metrics_aggr_fn=lambda contents, _: MetricRecord(
            average_metrics([dict(each['metrics']) for each in contents])
        ),
    )
    return STRATEGY_CLASS(ARGUMENTS)
""",
    "legacy": """
def evaluate_fn(number, arrays, _):
    figures = evaluate(number, arrays[0])
    return figures.pop('loss'), figures

def make_strategy():
    options = dict(
        fraction_fit=SAMPLED / 3, min_fit_clients=SAMPLED, min_available_clients=3,
        fraction_evaluate=EVALUATING / 3, min_evaluate_clients=EVALUATING,
        initial_parameters=ndarrays_to_parameters([weights]), evaluate_fn=evaluate_fn,
        on_fit_config_fn=lambda number: {**config, 'server-round': number},
        fit_metrics_aggregation_fn=lambda results: average_metrics([row for _, row in results]),
    )
    return STRATEGY_CLASS(ARGUMENTS)
""",
}

SUBCLASS = {
    "messages": """
class OwnStrategy(BASE_CLASS):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        <strategy_setup>

    def aggregate_train(self, number, replies):
        arrays, metrics = super().aggregate_train(number, replies)
        weights, figures = arrays['0'].numpy(), {}
        <aggregate>
        return ArrayRecord([weights + nudge(figures)]), MetricRecord({**metrics, **figures})

    <methods>
""",
    "legacy": """
class OwnStrategy(BASE_CLASS):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        <strategy_setup>

    def aggregate_fit(self, number, results, failures):
        parameters, metrics = super().aggregate_fit(number, results, failures)
        weights, figures = parameters_to_ndarrays(parameters)[0], {}
        <aggregate>
        return ndarrays_to_parameters([weights + nudge(figures)]), {**metrics, **figures}
""",
}

OWN_GRID = """
class OwnGrid(Grid):
    def __init__(self, inner):
        self.inner = inner
        <grid_setup>

    def send_and_receive(self, messages, *, timeout=None):
        messages = list(messages)
        if messages and messages[0].metadata.message_type == 'train':
            content = messages[0].content
            number, weights = content['config']['server-round'], content['arrays']['0'].numpy()
            figures = {}
            <grid>
            for message in messages:
                message.content['config'].update({f'echo-{k}': v for k, v in figures.items()})
        return self.inner.send_and_receive(messages, timeout=timeout)

    @property
    def run(self):
        return self.inner.run

    def set_run(self, run):
        self.inner.set_run(run)

    def create_message(self, *arguments, **options):
        return self.inner.create_message(*arguments, **options)

    def get_node_ids(self):
        return self.inner.get_node_ids()

    def push_messages(self, messages):
        return self.inner.push_messages(messages)

    def pull_messages(self, message_ids):
        return self.inner.pull_messages(message_ids)
"""

CLIENT = """
from . import kills

<client_module>
def fit(context, weights, config):
    number, partition = config['server-round'], context.node_config['partition-id']
    echoes = {name: config[name] for name in sorted(config) if name.startswith('echo-')}
    metrics = {'training': config['training'], 'number': number, **echoes}
    <client>
    kills.pass_by(context, f"client-{config['training']}-{number}")
    weights = weights + config['lr'] * update + config['nudge']
    weights += 0.01 * sum(math.sin(each) for each in echoes.values())
    return weights, {**metrics, 'loss': float(np.square(weights).sum())}

<client_entry>
"""

CLIENT_ENTRY = {
    "messages": """
app = ClientApp()

@app.train()
def train(message, context):
    content = message.content
    weights, metrics = fit(context, content['arrays']['0'].numpy(), content['config'])
    metrics = MetricRecord({**metrics, 'num-examples': context.node_config['partition-id'] + 1})
    content = RecordDict({'arrays': ArrayRecord([weights]), 'metrics': metrics})
    return Message(content, reply_to=message)

@app.evaluate()
def evaluate(message, context):
    loss = float(message.content['arrays']['0'].numpy().sum())
    metrics = MetricRecord({'loss': loss, 'num-examples': 1})
    return Message(RecordDict({'metrics': metrics}), reply_to=message)
""",
    "legacy": """
class Client(NumPyClient):
    def __init__(self, context):
        self.node = context

    def fit(self, parameters, config):
        weights, metrics = fit(self.node, parameters[0], config)
        return [weights], self.node.node_config['partition-id'] + 1, metrics

    def evaluate(self, parameters, config):
        return float(parameters[0].sum()), 1, {}

def client_fn(context):
    return Client(context).to_client()

app = ClientApp(client_fn)
""",
}

# The names that generated code may use. A module imports those that it mentions.
STANDARD_MODULES = """
array collections csv dataclasses datetime enum functools gzip hashlib heapq io itertools json
logging math os pickle queue random secrets sqlite3 tempfile threading time zlib
"""
NAMES = {
    "pathlib": "Path",
    "flwr.app": "ArrayRecord ConfigRecord Message MetricRecord RecordDict",
    "flwr.client": "NumPyClient",
    "flwr.clientapp": "ClientApp",
    "flwr.common": "ndarrays_to_parameters parameters_to_ndarrays",
    "flwr.server": "History LegacyContext Server ServerAppComponents ServerConfig "
    "SimpleClientManager",
    "flwr.server.workflow": "DefaultWorkflow",
    "flwr.serverapp": "Grid ServerApp",
}
STRATEGY_MODULE = {"messages": "flwr.serverapp.strategy", "legacy": "flwr.server.strategy"}
STRATEGY_NAMES = "DifferentialPrivacyServerSideFixedClipping FedAdam FedAvg FedAvgM Result"
