"""How an app reports its figures.

Twins that both lose a figure are still equal. So each habit names what Umbel must keep or warn of.
"""

from twins.catalogue.habit import habit


def _line(fields):
    return f"""
with open(output / 'metrics.jsonl', 'a') as file:
    print(json.dumps({{'round': number, {fields}}}, default=str), file=file)"""


# fmt: off
FIGURES = [
    habit("nested_figures", keeps="test.loss test.top",
          record=_line("'test': {'loss': figures['loss'], 'top': [1, 5]}")),
    habit("confusion_matrix", keeps="confusion.0 confusion.3",
          record=_line("'confusion': np.outer(weights, weights).tolist()")),
    habit("numpy_numbers", keeps="f1 hits",
          record=_line("'f1': np.float32(weights[0]), 'hits': np.int64(number)")),
    habit("rare_test", keeps="rare", record="""
        if number % 5 == 0:
            with open(output / 'metrics.jsonl', 'a') as file:
                print(json.dumps({'round': number, 'rare': weights[1]}), file=file)"""),
    habit("line_for_each_client", keeps="site#1 site#3", warns="has several values of", record="""
        with open(output / 'metrics.jsonl', 'a') as file:
            for site in range(3):
                print(json.dumps({'round': number, 'site': site + weights[2]}), file=file)"""),
    habit("key_for_each_class", 0.5, keeps="class_1099 top_accuracy",
          record=_line("**{f'class_{n}': n for n in range(1100)}, 'top_accuracy': weights[3]")),
    habit("printed_array", 0.5, warns="server.printed of round",
          record=_line("'printed': weights")),
    habit("history_by_the_clock", 0.5, needs="main", keeps="late clock",
          warns="numbered in their order", after="""
        timed = History()
        for tick in range(3):
            timed.add_metrics_centralized(1.8e9 + tick / 4, {'late': weights[0] + tick})"""),
    habit("last_steps_in_a_loop", 0.5, needs="messages main", keeps="stepped", after="""
        for step in (1, 2):
            stepper = FedAvg(fraction_evaluate=0.0, min_available_nodes=3)
            arrays = stepper.start(grid, ArrayRecord([weights]), 1, train_config=config).arrays
            weights = arrays['0'].numpy()
            with open(output / 'metrics.jsonl', 'a') as file:
                print(json.dumps({'round': step, 'stepped': weights[0]}), file=file)"""),
    habit("early_stop", needs="main", keeps="loss", end="raise SystemExit(0)"),
]
# fmt: on
