"""What a ServerApp writes to `output`, its UMBEL_RUN_DIR. `record` runs once figures are known."""

from twins.catalogue.habit import habit

# fmt: off
FILES = [
    habit("log_opened_once", released=True, setup="log = open(output / 'log.txt', 'w')",
          record="print(number, figures, file=log)", after="log.close()"),
    habit("log_opened_each_round", released=True, record="""
        with open(output / 'rounds.jsonl', 'a') as file:
            print(json.dumps({'round': number, **figures}), file=file)"""),
    habit("csv_with_a_header", setup="""
        table = open(output / 'table.csv', 'a', newline='')
        rows = csv.writer(table)
        rows.writerow(['round', 'loss'])""",
          record="rows.writerow([number, figures['loss']])\ntable.flush()"),
    habit("logging_to_a_file", released=True, setup="""
        logger = logging.getLogger('experiment')
        logger.setLevel(logging.INFO)
        logger.addHandler(logging.FileHandler(output / 'experiment.log'))""",
          record="logger.info('round %d: %s', number, figures)"),
    habit("best_model", released=True, setup="lowest = [float('inf')]", record="""
        if figures['loss'] < lowest[0]:
            lowest[0] = figures['loss']
            np.save(output / 'best.npy', weights)"""),
    habit("only_the_latest_model", released=True, record="""
        (output / 'models').mkdir(exist_ok=True)
        for old in list((output / 'models').iterdir()):
            old.unlink()
        np.save(output / 'models' / f'round-{number}.npy', weights)"""),
    habit("results_read_and_rewritten", released=True,
          setup="(output / 'results.json').write_text('[]')", record="""
        earlier = json.loads((output / 'results.json').read_text())
        (output / 'results.json').write_text(json.dumps([*earlier, figures]))"""),
]
# fmt: on
