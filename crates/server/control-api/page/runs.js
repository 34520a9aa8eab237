// The list of runs, and one run.

const RUN_ADVICE = 'Submit an app with `umbel run APP` or `flwr run`.';
const LOG_LETTERS = 300000;
const OUTPUTS_EVERY_MILLIS = 15000;

const runState = (run) => (run.status === 'completed' && run.short ? 'short' : run.status);
const absence = (run) => run.absent.length > 0 && `It started without ${run.absent.join(', ')}`;
const beginning = (run) => (run.resumed ? `It was resumed after round ${run.resumed.round}` : run.started_over && `It started over, because ${run.started_over}`);
const runTime = (run) => run.started_at && span((run.finished_at ? Date.parse(run.finished_at) : server.now) - Date.parse(run.started_at));
const campaignLink = (name) => name && h('a', { href: `#/campaigns/${name}` }, name);

function runTable(runs) {
  return table([
    { name: 'Run', cell: (run) => runLink(run.id) },
    { name: 'Status', cell: (run) => badge(runState(run)) },
    { name: 'App', kind: 'name', cell: (run) => run.app },
    { name: 'Campaign', cell: (run) => campaignLink(run.campaign) ?? '–' },
    { name: 'Submitted', cell: (run) => ago(run.submitted_at) },
    { name: 'Time', kind: 'number', cell: (run) => runTime(run) ?? '–' },
    { name: 'Details', kind: 'text', cell: (run) => h('span.clamp', { title: run.details }, run.details || run.short || run.client_error || absence(run) || beginning(run)) },
  ], runs);
}

const runsPage = {
  title: () => 'Runs',
  load: ({ query }) => server.get('runs', query),

  draw({ runs, next }, { query }) {
    const statuses = ['pending', 'starting', 'running', 'completed', 'failed', 'stopped'];
    return [
      heading('Runs'),
      h('div.toolbar', null, chips('state', [[null, 'all'], ...statuses.map((status) => [status, status])])),
      runs.length ? runTable(runs) : empty(query.state ? `No run is ${query.state}` : 'No runs yet', RUN_ADVICE),
      h('footer', null, pager(query.before && ['Newest', { before: null }], next && ['Older', { before: next }])),
    ];
  },
};

async function readLog(id, known = { text: '', cursor: 0 }) {
  const more = await server.get('log', { id, after: known.cursor });
  const text = (more.is_cut ? '' : known.text) + more.text.replace(/\x1b\[[\d;]*[a-zA-Z]/g, '');
  return { text: text.slice(-LOG_LETTERS), cursor: more.cursor, isCut: known.isCut || more.is_cut || text.length > LOG_LETTERS };
}

/** Listing may mean a call to S3, and its failure is no reason to hide the run. */
async function readOutputs(id, status, known) {
  if (known?.status === status && server.now - known.at < OUTPUTS_EVERY_MILLIS) return known;
  const listed = await server.get('outputs', { id }).catch((error) => ({ trouble: error.message }));
  return { ...listed, status, at: server.now };
}

function outputList({ files, total, link, trouble }) {
  if (trouble) return empty('The outputs cannot be listed', trouble);
  if (!total) return empty('No outputs', 'What a ServerApp writes to `$UMBEL_RUN_DIR` appears here.');
  return [
    table([{ name: 'File', kind: 'text', cell: ([name]) => name }, { name: 'Size', kind: 'number', cell: ([, size]) => bytes(size) }], files),
    h('footer', null,
      h('span.quiet', null, total > files.length ? `The first ${files.length} of ${count(total)} files` : plural(total, 'file')),
      link ? h('a.button', { href: base + link }, 'Download all') : h('span.quiet', null, prose('Its owner or an admin gets them with `umbel pull`.'))),
  ];
}

const runPage = {
  title: ({ why }) => `Run ${shortId(why.run.id)}`,

  async load({ id, query }, known) {
    const run = await server.get('run', { id });
    const [rounds, curves, log, outputs] = await Promise.all([
      server.get('timeline', { id, before: query.before }), server.get('curves', { id }),
      readLog(id, known?.log), readOutputs(id, run.why.run.status, known?.outputs),
    ]);
    return { ...run, rounds, curves: curves[id], log, outputs };
  },

  draw({ why: { run, summary, advice, events }, config, rounds, curves, log, outputs }) {
    const simulated = run.simulation && 'A simulation keeps its messages to itself, so Umbel sees only its figures, log and outputs.';
    const lines = [{ curves: mapValues(curves, pointsOf), label: `run ${run.id}`, colour: 0 }];
    const { measure, chooser } = chooseMeasure(lines, rounds.has_devices);
    const hasMetrics = Object.keys(curves).some((key) => !isTotal(key));
    return [
      heading(['Run ', h('span.id', null, run.id)], badge(runState(run))),
      h('div.card.notice', { 'data-tone': TONES[runState(run)] }, h('div', null,
        h('b', null, sentence(summary.replace(` ${run.id}`, ''))), run.short && h('p', null, `It is short: ${run.short}`),
        run.client_error && h('p', null, `${plural(run.error_replies, 'error')} from ClientApps, first: ${run.client_error}`), absence(run) && h('p', null, absence(run)),
        beginning(run) && h('p', null, beginning(run)), adviceList(advice))),
      facts([
        ['App', `${run.app} ${run.version}`], ['Campaign', campaignLink(run.campaign)], ['Owner', run.owner],
        ['Submitted', clock(run.submitted_at)], [rounds.has_devices ? 'Real time' : 'Time', runTime(run)], ['Seed', run.seed?.toString()], ['ServerApp', run.flwr && `flwr ${run.flwr} (${run.app_env})`],
        ...config.map(([key, value]) => [h('code', null, key), value]),
      ]),
      section('Rounds', timeline(rounds, simulated || 'They appear when the ServerApp sends its first message.')),
      section('Metrics', hasMetrics && h('div.toolbar.controls', null, chooser, scaleChips()), charts(lines, measure, 'What the strategy and `evaluate_fn` compute appears here, round by round.')),
      section('Log', h('div.card.log', { tabindex: 0 }, h('pre', null, log.text || 'Nothing has been printed yet.')),
        log.isCut && h('p.quiet', null, prose(`This is its end; \`umbel logs ${run.id}\` prints all of it.`))),
      section('Outputs', outputList(outputs)),
      section('Latest events', eventTable(events)),
    ];
  },
};
