"""What ClientApps do, and what they are told. The judge ignores the values of `*seconds`."""

from twins.catalogue.habit import habit

# fmt: off
CLIENTS = [
    habit("stateless_client", 2, released=True, client="update = np.cos(weights + partition)"),
    habit("client_seeded_per_message", 2, released=True, client="""
        np.random.seed(SEED + 100 * number + partition)
        update = np.random.normal(size=4)"""),
    habit("client_seeded_at_import", released=True, client_module="random.seed(SEED)",
          client="update = np.sin(weights + random.random())"),
    habit("client_with_momentum", 2, released=True, client="""
        update = np.cos(weights + partition)
        if 'momentum' in context.state:
            update += 0.9 * context.state['momentum']['0'].numpy()
        context.state['momentum'] = ArrayRecord([update])"""),
    habit("client_with_a_pickled_generator", released=True, client="""
        saved = context.state.get('rng')
        rng = pickle.loads(saved['state']) if saved else random.Random(SEED + partition)
        update = np.array([rng.random() for _ in weights])
        context.state['rng'] = ConfigRecord({'state': pickle.dumps(rng)})"""),
    habit("client_that_times_itself", released=True, client="""
        began = time.perf_counter()
        update = np.cos(weights + partition)
        metrics['train_seconds'] = time.perf_counter() - began"""),
]

CONFIGS = [
    habit("path_in_config", setup="config['folder'] = str(output)"),
    habit("start_time_in_config", setup="config['started'] = datetime.datetime.now().isoformat()"),
    habit("deadline_in_config", evaluate="config['deadline'] = time.time() + 60"),
    habit("decaying_rate_in_config", released=True, evaluate="config['lr'] *= 0.9"),
]
# fmt: on
