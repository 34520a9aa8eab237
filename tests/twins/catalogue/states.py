"""What a ServerApp remembers from round to round.

`make` creates the state, and `use` changes it and sets `value`, given `number` and `weights`.
`$x` is a variable, which a holder turns into a global, an attribute or the like. `define` goes at
the top of the holder's module.
"""

from twins.catalogue.habit import habit

RARE = 0.08

# fmt: off
STATES = [
    habit("counter", released=True, make="$n = 0", use="$n += 1\nvalue = $n"),
    habit("best_so_far", released=True, make="$best = None", use="""
        if $best is None or weights[0] > $best:
            $best = float(weights[0])
        value = $best + number"""),
    habit("flag", released=True, make="$warm, $phase = False, 'warm-up'", use="""
        value = $warm + len($phase)
        if number == 1:
            $warm = True
            $phase = 'main'"""),
    habit("history", released=True, make="$losses = []",
          use="$losses.append(float(weights.sum()))\nvalue = sum($losses)"),
    habit("nested_dict", released=True, make="$log = {'rounds': {}}",
          use="$log['rounds'][number] = {'w': weights.copy()}\nvalue = sum($log['rounds'])"),
    habit("moving_average", released=True, make="$mean = np.zeros(4)",
          use="$mean *= 0.5\n$mean += weights\nvalue = $mean.sum()"),
    habit("array_view", make="$flat = np.zeros(8)\n$layer = $flat[2:6]",
          use="$layer += weights\nvalue = $flat.sum()"),
    habit("view_made_in_a_round", make="$flat = np.zeros(8)\n$layer = None", use="""
        if $layer is None:
            $layer = $flat.reshape(2, 4)[1]
        $layer += weights
        value = $flat.sum()"""),
    habit("aliased_list", released=True, make="$all = []\n$by_name = {'loss': $all}",
          use="$by_name['loss'].append(number)\nvalue = len($all)"),
    habit("numpy_generator", released=True, make="$rng = np.random.default_rng(SEED)",
          use="value = $rng.normal()"),
    habit("random_state", released=True, make="$rng = np.random.RandomState(SEED)",
          use="value = $rng.randn()"),
    habit("python_random", released=True, make="$rng = random.Random(SEED)",
          use="value = $rng.gauss(0, 1)"),
    habit("seed_sequence", make="$seeds = np.random.SeedSequence(SEED)",
          use="value = np.random.default_rng($seeds.spawn(1)[0]).random()"),
    habit("bound_method", make="$draw = random.Random(SEED).random", use="value = $draw()"),
    habit("bytes_io", make="$best = io.BytesIO()\nnp.save($best, np.zeros(4))", use="""
        if number in (1, 2):
            $best.seek(0)
            np.save($best, weights)
        $best.seek(0)
        value = np.load($best).sum()"""),
    habit("string_io", make="$text = io.StringIO()",
          use="print('round', number, file=$text)\nvalue = len($text.getvalue())"),
    habit("csv_writer", make="$text = io.StringIO()\n$writer = csv.writer($text)",
          use="$writer.writerow([number, 'done'])\nvalue = $text.tell()"),
    habit("byte_array", make="$seen = bytearray()\n$sums = array.array('d')",
          use="$seen.append(number)\n$sums.append(sum($seen))\nvalue = sum($sums)"),
    habit("event", make="$converged = threading.Event()", use="""
        if number == 1:
            $converged.set()
        value = $converged.is_set()"""),
    habit("lock", released=True, make="$lock = threading.Lock()\n$total = [0]", use="""
        with $lock:
            $total[0] += number
        value = $total[0]"""),
    habit("thread_local", make="$local = threading.local()",
          use="$local.calls = getattr($local, 'calls', 0) + 1\nvalue = $local.calls"),
    habit("default_factory", make="""
        $delays = collections.defaultdict(lambda rng=np.random.default_rng(SEED): rng.normal())""",
          use="value = $delays[number] + $delays[1]"),
    habit("default_lists", released=True, make="$by_parity = collections.defaultdict(list)",
          use="$by_parity[number % 2].append(number)\nvalue = sum($by_parity[1])"),
    habit("tally", released=True, make="$picks = collections.Counter()",
          use="$picks.update([number % 3, 0])\nvalue = $picks.most_common(1)[0][1]"),
    habit("ordered_dict", make="$recent = collections.OrderedDict(a=1, b=2, c=3)",
          use="$recent.move_to_end('abc'[number * number % 3])\n"
              "value = int(''.join(map(str, $recent.values())))"),
    habit("set_order", make="$ids = {random.Random(i).getrandbits(63) for i in range(40)}",
          use="value = sum(random.Random(number).sample(list($ids), 4)) % 1000"),
    habit("set_with_removals", make="$pool = set(range(0, 640, 16))", use="""
        $pool -= set(list($pool)[1::4])
        $pool.update([number * 64 + 3, number * 32 + 1024])
        value = sum(place * each for place, each in enumerate($pool))"""),
    habit("set_pop", make="$waiting = set(range(30))",
          use="value = $waiting.pop()\n$waiting.add(value)"),
    habit("set_of_strings", seeded=False,
          make="$sites = {f'site-{i}' for i in range(12)}\n$order = []", use="""
        if not $order:
            $order.extend($sites)
        value = list($sites) == $order"""),
    habit("readline", make="$file = open('schedule.csv')",
          use="value = float($file.readline().split(',')[1])"),
    habit("next_line", make="$file = open('schedule.csv')\nnext($file)",
          use="value = float(next($file).split(',')[1])"),
    habit("csv_reader", make="$rows = csv.reader(open('schedule.csv', newline=''))",
          use="value = float(next($rows)[1])"),
    habit("dict_reader", 0.5, make="$rows = csv.DictReader(open('schedule.csv'), ['round', 'lr'])",
          use="value = float(next($rows)['lr'])"),
    habit("file_beside_code", make="$file = open(__file__, 'rb')",
          use="value = sum($file.read(9))"),
    habit("temporary_directory", make="$scratch = tempfile.TemporaryDirectory()", use="""
        np.save(Path($scratch.name) / f'round-{number}.npy', weights)
        value = sum(np.load(path).sum() for path in sorted(Path($scratch.name).iterdir()))"""),
    habit("mkdtemp", make="$folder = tempfile.mkdtemp()", use="""
        Path($folder, f'{number}.done').touch()
        value = len(os.listdir($folder))"""),
    habit("temporary_file", make="$spill = tempfile.TemporaryFile()",
          use="$spill.write(weights.tobytes())\nvalue = $spill.tell()"),
    habit("named_temporary_file", make="$spill = tempfile.NamedTemporaryFile('w')", use="""
        print(number, file=$spill, flush=True)
        value = len(Path($spill.name).read_text())"""),
    habit("cached_draws", make="""
        $speed = functools.lru_cache(maxsize=None)(lambda client: random.random())""",
          use="value = $speed(number % 2) + $speed(number)"),
    habit("small_cache", 0.5, make="""
        $speed = functools.lru_cache(maxsize=2)(lambda client: np.random.rand())""",
          use="value = $speed(0) + $speed(number // 2 + 1)"),
    habit("cached_property", define="""
        class Split:
            @functools.cached_property
            def offset(self):
                return random.random()""", make="$split = Split()", use="value = $split.offset"),
    habit("count", released=True, make="$ids = itertools.count(1)", use="value = next($ids)"),
    habit("count_next", make="$next_id = itertools.count().__next__", use="value = $next_id()"),
    habit("cycle", released=True, make="$rates = itertools.cycle([0.1, 0.2, 0.3, 0.5, 0.7])",
          use="value = next($rates)"),
    habit("list_iterator", released=True, make="$rates = iter([0.9**i for i in range(50)])",
          use="value = next($rates)"),
    habit("array_iterator", make="$batches = iter(np.arange(100.0).reshape(50, 2))",
          use="value = next($batches).sum()"),
    habit("stacked_iterators", make="""
        $plan = enumerate(zip(range(50), itertools.chain([5, 4], itertools.repeat(1))))""",
          use="index, (step, epochs) = next($plan)\nvalue = index + step * epochs"),
    habit("map_iterator", 0.5, make="$rates = map(lambda step: 1 / (1 + step), range(50))",
          use="value = next($rates)"),
    habit("deque", released=True, make="$window = collections.deque(maxlen=4)",
          use="$window.append(float(weights[1]))\nvalue = sum($window)"),
    habit("heap", released=True, make="$top = []",
          use="heapq.heappush($top, (float(weights[2]), number))\nvalue = $top[0][1] + len($top)"),
    habit("queue", make="$stale = queue.Queue()", use="""
        $stale.put(number)
        value = $stale.get() if $stale.qsize() > 2 else -1"""),
    habit("simple_queue", 0.5, make="$late = queue.SimpleQueue()", use="""
        $late.put(number)
        value = $late.get() if $late.qsize() > 2 else -1"""),
    habit("dataclass", released=True, define="""
        @dataclasses.dataclass
        class Progress:
            steps: int = 0
            norms: list = dataclasses.field(default_factory=list)""",
          make="$progress = Progress()", use="""
        $progress.steps += 1
        $progress.norms.append(float(np.linalg.norm(weights)))
        value = $progress.steps + sum($progress.norms)"""),
    habit("frozen_dataclass", released=True, define="""
        @dataclasses.dataclass(frozen=True)
        class Settings:
            rate: float = 1.0""", make="$settings = Settings()", use="""
        $settings = dataclasses.replace($settings, rate=$settings.rate * 0.9)
        value = $settings.rate"""),
    habit("slots", released=True, define="""
        class Meter:
            __slots__ = ('total', 'last')""", make="$meter = Meter()\n$meter.total = 0", use="""
        $meter.total += getattr($meter, 'last', 0)
        $meter.last = number
        value = $meter.total"""),
    habit("named_tuple", released=True, define="Best = collections.namedtuple('Best', 'round sum')",
          make="$best = Best(0, 0)",
          use="$best = Best(number, $best.sum + number)\nvalue = $best.sum"),
    habit("enum", released=True, define="Phase = enum.Enum('Phase', 'WARM_UP MAIN')",
          make="$phase = Phase.WARM_UP", use="""
        value = $phase is Phase.MAIN
        if number == 1:
            $phase = Phase.MAIN"""),
    habit("dict_subclass", define="""
        class Options(dict):
            __getattr__ = dict.get
            __setattr__ = dict.__setitem__""", make="$options = Options(rate=1.0)",
          use="$options.rate *= 0.9\nvalue = $options.rate"),
    habit("lambdas_made_in_a_round", make="$penalties = []", use="""
        $penalties.append(lambda w, scale=number: scale * w[0])
        value = sum(penalty(weights) for penalty in $penalties)"""),
    habit("closure_made_in_a_round", define="""
        def decay_from(rate):
            def step():
                nonlocal rate
                rate *= 0.9
                return rate
            return step""", make="$schedule = decay_from(1.0)", use="""
        if number == 2:
            $schedule = decay_from(float(weights[0]))
        value = $schedule()"""),
    habit("flower_records", released=True, make="$kept = RecordDict()", use="""
        $kept[f'round-{number}'] = ArrayRecord([weights])
        value = sum(record['0'].numpy().sum() for record in $kept.values())"""),
    habit("generator_function", RARE, refusable=True, define="""
        def rates():
            rate = 1.0
            while True:
                rate *= 0.9
                yield rate""", make="$rates = rates()", use="value = next($rates)"),
    habit("generator_expression", RARE, refusable=True,
          make="$rates = (0.9**i for i in range(50))", use="value = next($rates)"),
    habit("running_hash", RARE, refusable=True, make="$digest = hashlib.sha256()",
          use="$digest.update(weights.tobytes())\nvalue = $digest.digest()[0]"),
    habit("sqlite", RARE, refusable=True, make="""
        $db = sqlite3.connect(':memory:')
        $db.execute('create table rounds (number)')""", use="""
        $db.execute('insert into rounds values (?)', [number])
        value = $db.execute('select sum(number) from rounds').fetchone()[0]"""),
    habit("compressor", RARE, refusable=True, make="$packer = zlib.compressobj()", use="""
        value = len($packer.compress(bytes(range(99))) + $packer.flush(zlib.Z_SYNC_FLUSH))"""),
]

# State with a place of its own, which needs no holder.
AMBIENT_STATES = [
    habit("global_random", released=True, evaluate="figures['global_random'] = random.random()"),
    habit("global_numpy", released=True, evaluate="figures['global_numpy'] = np.random.randn()"),
    habit("environment", evaluate="""
        os.environ['LAB_STEPS'] = str(int(os.environ.get('LAB_STEPS', 0)) + 1)
        figures['environment'] = int(os.environ['LAB_STEPS'])"""),
    habit("server_context_state", released=True, evaluate="""
        if 'progress' not in context.state:
            context.state['progress'] = MetricRecord({'sum': 0.0})
        context.state['progress']['sum'] += float(weights[0])
        figures['server_context_state'] = context.state['progress']['sum']"""),
    habit("cached_function", module="""
        @functools.cache
        def client_delay(client):
            return np.random.exponential()""",
          evaluate="figures['cached_function'] = client_delay(number % 2)"),
]
# fmt: on
