"""Which of Flower's loops trains, with which strategy, on how many of the three nodes.

The trait `messages` means the Message API, `legacy` the older one, and `main` that the app has
code after its training.
"""

from twins.catalogue.habit import habit

_START = """
result = make_strategy().start(
    grid, ArrayRecord([weights]), %s, train_config=config, evaluate_fn=evaluate_fn
)
weights = result.arrays['0'].numpy()
tables = result.train_metrics_clientapp, result.evaluate_metrics_serverapp
summary[f"history-{config['training']}"] = [
    {number: row.get('loss') for number, row in table.items()} for table in tables
]
"""
_ONE_TRAINING = _START % "ROUNDS"
_OWN_START = """
def start(self, grid, initial_arrays, num_rounds=3, timeout=3600, train_config=None,
          evaluate_config=None, evaluate_fn=None):
    result, arrays, best = Result(), initial_arrays, float('inf')
    evaluate_config = evaluate_config or ConfigRecord()
    <loop_setup>
    result.evaluate_metrics_serverapp[0] = evaluate_fn(0, arrays)
    %s
        messages = self.configure_train(number, arrays, train_config, grid)
        replies = grid.send_and_receive(messages, timeout=timeout)
        arrays, metrics = self.aggregate_train(number, replies)
        result.arrays, result.train_metrics_clientapp[number] = arrays, metrics
        messages = self.configure_evaluate(number, arrays, evaluate_config, grid)
        replies = grid.send_and_receive(messages, timeout=timeout)
        if metrics := self.aggregate_evaluate(number, replies):
            result.evaluate_metrics_clientapp[number] = metrics
        result.evaluate_metrics_serverapp[number] = scores = evaluate_fn(number, arrays)
        if scores['loss'] < best:
            best = scores['loss']
        weights, figures = arrays['0'].numpy(), {'best': best}
        <loop>
        train_config.update({f'echo-{name}': each for name, each in figures.items()})
    return result
"""
_COMPONENTS = "ServerAppComponents(%s, config=ServerConfig(num_rounds=ROUNDS))"

# fmt: off
APIS = [
    habit("strategy_start", 30, released=True, gives="messages main", train=_ONE_TRAINING),
    habit("two_trainings", 10, released=True, gives="messages main twice", train=f"""
{_START % 2}
kills.pass_by(context, 'between')
<between>
config['training'] = 2
config['lr'] *= 0.5
{_ONE_TRAINING}"""),
    habit("start_that_calls_super", 8, gives="messages main subclass", train=_ONE_TRAINING,
          methods="""
        def start(self, grid, initial_arrays, num_rounds, **options):
            before = initial_arrays['0'].numpy()
            result = super().start(grid, initial_arrays, num_rounds, **options)
            result.arrays = ArrayRecord([0.9 * result.arrays['0'].numpy() + 0.1 * before])
            return result"""),
    habit("start_with_a_for_loop", 8, gives="messages main subclass own_loop", train=_ONE_TRAINING,
          methods=_OWN_START % "for number in range(1, num_rounds + 1):"),
    habit("start_with_a_while_loop", 4, gives="messages main subclass own_loop",
          train=_ONE_TRAINING,
          methods=_OWN_START % "number = 0\n    while number < num_rounds:\n        number += 1"),
    habit("server_fn", 20, released=True, gives="legacy",
          train="return " + _COMPONENTS % "strategy=make_strategy()"),
    habit("server_with_its_own_fit", 5, gives="legacy own_loop", classes="""
        class OwnServer(Server):
            def fit(self, num_rounds, timeout):
                history = History()
                self.parameters = self.strategy.initialize_parameters(self.client_manager())
                <loop_setup>
                for number in range(1, num_rounds + 1):
                    self.parameters, metrics, _ = self.fit_round(number, timeout)
                    history.add_metrics_distributed_fit(number, metrics)
                    loss, scores = self.strategy.evaluate(number, self.parameters)
                    weights, figures = parameters_to_ndarrays(self.parameters)[0], {}
                    <loop>
                    self.parameters = ndarrays_to_parameters([weights + nudge(figures)])
                    history.add_loss_centralized(number, loss)
                    history.add_metrics_centralized(number, {**scores, **figures})
                return history, 0.0""", train=f"""
        server = OwnServer(client_manager=SimpleClientManager(), strategy=make_strategy())
        return {_COMPONENTS % "server=server"}"""),
    habit("default_workflow", 12, released=True, gives="legacy main", train="""
        legacy = LegacyContext(context, ServerConfig(num_rounds=ROUNDS), make_strategy())
        DefaultWorkflow()(grid, legacy)
        weights = legacy.state['parameters'].to_numpy_ndarrays()[0]
        summary['history'] = legacy.history.losses_centralized"""),
    habit("hand_written_loop", 1.5, refusable=True, gives="messages main hand_written", train="""
        for number in range(1, ROUNDS + 1):
            config['server-round'] = number
            content = RecordDict({'arrays': ArrayRecord([weights]), 'config': config})
            nodes = random.sample(list(grid.get_node_ids()), 2)
            replies = grid.send_and_receive([Message(content, node, 'train') for node in nodes])
            contents = [reply.content for reply in replies]
            average_metrics([dict(each['metrics']) for each in contents])
            weights = np.mean([each['arrays']['0'].numpy() for each in contents], axis=0)
            with open(output / 'metrics.jsonl', 'a') as file:
                print(json.dumps({'round': number, **evaluate(number, weights)}), file=file)"""),
]

STRATEGIES = [
    habit("fed_avg", 3, released=True, base="FedAvg", arguments="**options"),
    habit("fed_adam", 2, released=True, base="FedAdam", arguments="eta=0.2, **options"),
    habit("fed_avg_m", 2, released=True, base="FedAvgM",
          arguments="server_momentum=0.7, **options"),
    habit("differential_privacy", released=True, base="DifferentialPrivacyServerSideFixedClipping",
          arguments="FedAvg(**options), 0.1, 1.0, SAMPLED"),
]

# Each message costs a process, so few apps use every node or evaluate on them.
SAMPLING = [
    habit("one_node_a_round", 6, released=True, module="SAMPLED, EVALUATING = 1, 0"),
    habit("two_nodes_a_round", 3, released=True, module="SAMPLED, EVALUATING = 2, 0"),
    habit("every_node_and_evaluation", released=True, module="SAMPLED, EVALUATING = 3, 1"),
]
# fmt: on
