"""What a ServerApp writes to `output`, its UMBEL_RUN_DIR. `record` runs once figures are known.

Runs share their working directory, so each has a folder there, which it moves to `output` at last.
"""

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
    habit("dated_folder", setup="""
        dated = output / 'dated' / datetime.datetime.now().strftime('%Y-%m-%d/%H-%M-%S.%f')
        dated.mkdir(parents=True)
        dated_log = open(dated / 'open.txt', 'w')""", record="""
        print(number, file=dated_log)
        with open(dated / 'rounds.txt', 'a') as file:
            print(number, figures, file=file)""", after="""
        dated_log.close()
        dated.rename(output / 'dated' / 'last')"""),
    habit("dated_log_of_a_logger", setup="""
        stamp = datetime.datetime.now().strftime('%Y%m%d_%H%M%S_%f')
        stamped = logging.getLogger('stamped')
        stamped.addHandler(logging.FileHandler(output / f'stamped_{stamp}.log'))""",
          record="stamped.warning('round %d', number)",
          after="(output / f'stamped_{stamp}.log').rename(output / 'stamped.log')"),
    habit("links_folders_and_deletions", setup="""
        (tree := output / 'tree').mkdir()
        (tree / 'unfinished').touch()""", record="""
        if number == 1:
            (tree / 'unfinished').unlink(missing_ok=True)
            (tree / 'plots').mkdir(exist_ok=True)
        (tree / f'{number}.txt').write_text(str(number))
        (tree / 'latest').unlink(missing_ok=True)
        (tree / 'latest').symlink_to(f'{number}.txt')
        if number == 2 and not (tree / 'second').exists():
            (tree / 'second').symlink_to(tree / '2.txt')""",
          after="summary['tree'] = {it.name: it.is_symlink() for it in sorted(tree.iterdir())}"),
    habit("looks_at_its_files_between_trainings", 3, needs="twice", record="""
        (output / f"seen-{config['training']}-{number}").touch()""",
          between="summary['seen'] = sorted(it.name for it in output.glob('seen-*'))"),
    habit("binary_log", setup="pickles = open(output / 'rounds.pickle', 'wb')",
          record="pickle.dump(number, pickles)", after="pickles.close()"),
    habit("compressed_log", 0.2, refusable=True,
          setup="packed = gzip.GzipFile(output / 'log.gz', 'w', mtime=0)",
          record="packed.write(bytes([number]))", after="packed.close()"),
    habit("files_in_the_working_directory", 2, setup="""
        (own := Path(f'run-{context.run_id}')).mkdir()
        (own / 'count.txt').write_text('0')
        own_log = open(own / 'log.txt', 'w', buffering=1)""", record="""
        print(number, figures, file=own_log)
        (own / 'count.new').write_text(str(int((own / 'count.txt').read_text()) + 1))
        (own / 'count.new').replace(own / 'count.txt')""", after="""
        own_log.close()
        own.rename(output / 'own')"""),
]
# fmt: on
