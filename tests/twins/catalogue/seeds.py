"""How a ServerApp seeds itself."""

from twins.catalogue.habit import habit

_SEED = "random.seed(SEED)\nnp.random.seed(SEED)"

SEEDING = [
    habit("seeded_in_main", 3, released=True, seed=_SEED),
    habit("seeded_at_import", released=True, module=_SEED),
    habit(
        "seeded_each_round",
        released=True,
        seed=_SEED,
        evaluate="random.seed(SEED + number)",
    ),
]


def _drawn(name, source):
    """No callback uses main's variable, and the seed differs from run to run.

    So the app reports whether the seed stays the one that the clients got in round 1.
    """
    return habit(
        name,
        needs="main",
        seeded=False,
        draw=f"split_seed = {source}",
        setup="config['split-seed'] = split_seed\nfirst_round = {}",
        evaluate="""
            if number >= 1:
                told = first_round.setdefault('seed', config['split-seed'])
                figures['clients_keep_their_seed'] = int(config['split-seed'] == told)""",
        after="summary['reported_seed_was_used'] = split_seed == first_round['seed']",
    )


DRAWN_SEEDS = [
    _drawn("seed_from_random", "random.randrange(10**9)"),
    _drawn("seed_from_numpy", "int(np.random.randint(10**9))"),
    _drawn("seed_from_a_new_generator", "int(np.random.default_rng().integers(10**9))"),
    _drawn("seed_from_the_clock", "time.time_ns() % 10**9"),
    _drawn("seed_from_secrets", "secrets.randbits(30)"),
]
