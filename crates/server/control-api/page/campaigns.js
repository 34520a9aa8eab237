// The list of campaigns, and one campaign. A report is the latter alone.

const RUNS_ON_PAGE = 50;

function campaignTable(campaigns) {
  return table([
    { name: 'Campaign', cell: (campaign) => campaignLink(campaign.name) },
    { name: 'Status', cell: (campaign) => badge(campaign.status) },
    { name: 'Progress', cell: progress },
    { name: 'Completed', kind: 'number', cell: (campaign) => `${count(campaign.completed)} of ${count(campaign.total)}` },
    { name: 'Began', cell: (campaign) => ago(campaign.created_at) },
    { name: 'Details', kind: 'text', cell: (campaign) => campaign.reason || timeLeft(campaign) },
  ], campaigns);
}

const timeLeft = ({ seconds_left: left }) => left > 0 && `about ${span(Math.ceil(left) * 1000)} left`;

const campaignsPage = {
  title: () => 'Campaigns',
  load: () => server.get('campaigns'),
  draw: ({ campaigns }) => [
    heading('Campaigns'),
    campaigns.length ? campaignTable(campaigns) : empty('No campaigns yet', 'Describe a sweep in a file, and start it with `umbel campaign run FILE`.'),
  ],
};

/** The config keys that differ between runs, each with its values. */
function sweptKeys(rows) {
  const keys = [...new Set(rows.flatMap((row) => Object.keys(row.config)))].sort(naturally);
  const valuesOf = (key) => [...new Set(rows.map((row) => setting(row, key)))].sort(byValue);
  return new Map(keys.map((key) => [key, valuesOf(key)]).filter(([, values]) => values.length > 1));
}

const setting = (row, key) => (Object.hasOwn(row.config, key) ? row.config[key] : null);
const isMissing = (value) => value === null || value === undefined;

/** Numbers by size, even as text; then words; then what is missing. */
function byValue(a, b) {
  if (isMissing(a) || isMissing(b)) return isMissing(a) - isMissing(b);
  return Number(a) - Number(b) || naturally(String(a), String(b));
}

/** Beside what a table needs, each has an `id` and a `value` to sort by. */
function resultColumns(rows, swept) {
  const metrics = [...new Set(rows.flatMap((row) => Object.keys(row.metrics)))].sort(naturally);
  const column = (id, name, kind, value, show = (known) => known ?? '–') => ({ id, name, kind, value, cell: (row) => show(value(row), row) });
  return [
    column('number', '#', 'number', (row) => row.number),
    ...[...swept.keys()].map((key) => column(`config:${key}`, key, 'name', (row) => setting(row, key))),
    column('status', 'Status', null, (row) => row.status, (status, row) => [badge(status), !row.listed && h('span.quiet', { title: 'The campaign\'s file no longer lists this run' }, ' unlisted')]),
    column('round', 'Round', 'number', (row) => (Object.keys(row.rounds).length ? Math.max(...Object.values(row.rounds)) : null)),
    ...metrics.map((key) => column(`metric:${key}`, key, 'number', (row) => row.metrics[key], (value, row) => h('span', { title: key in row.rounds ? `Round ${row.rounds[key]}` : null }, figure(value), row.umbel_means.includes(key) && ' *'))),
    ...(new Set(rows.map((row) => row.fingerprint).filter(Boolean)).size > 1 ? [column('fingerprint', 'Fingerprint', 'name', (row) => row.fingerprint?.slice(0, 8))] : []),
    column('time', 'Time', 'number', (row) => row.seconds, (seconds) => (isMissing(seconds) ? '–' : span(seconds * 1000))),
    column('attempts', 'Attempts', 'number', (row) => row.attempts.length),
    column('run', 'Run', null, (row) => row.attempts.at(-1), (id) => (id ? runLink(id) : '–')),
    column('details', 'Details', 'text', (row) => row.details, (text) => h('span.clamp', { title: text }, text)),
  ];
}

/** The table's columns, and its page of rows in the order that the address asks for. */
function arrange(all, query) {
  const rows = [...all.values()];
  const swept = sweptKeys(rows);
  const columns = resultColumns(rows, swept);
  const sorted = columns.find((column) => column.id === query.sort) ?? columns[0];
  const sign = query.down ? -1 : 1;
  rows.sort((a, b) => {
    const [first, second] = [sorted.value(a), sorted.value(b)];
    return byValue(first, second) * (isMissing(first) || isMissing(second) ? 1 : sign) || a.number - b.number;
  });
  for (const column of columns) {
    const down = column === sorted && !query.down ? 1 : null;
    column.header = h('a', { href: linkWith({ sort: column.id, down, skip: null }) }, column.name);
  }
  sorted.order = query.down ? 'descending' : 'ascending';
  const skip = Number(query.skip ?? 0);
  return { swept, columns, skip, shown: rows.slice(skip, skip + RUNS_ON_PAGE) };
}

async function saveCsv(name) {
  const href = URL.createObjectURL(new Blob([await server.get('csv', { id: name })], { type: 'text/csv' }));
  h('a', { href, download: `${name}.csv` }).click();
}

/** What a failed or stopped attempt left behind is no result. Its own page shows that. */
const attemptOf = (row) => ['completed', 'running'].includes(row.status) && row.attempts.at(-1);

const campaignPage = {
  title: ({ campaign }) => `Campaign ${campaign.name}`,
  /** The number of the run whose row the pointer is on. */
  pointedAt: null,

  async load({ id, query }, known) {
    const changes = await server.get('campaign', { id, after: known?.campaign.cursor });
    const { campaign } = changes;
    // A changed file can take runs away, which no list of changes shows.
    if (known && ['total', 'created_at'].some((key) => known.campaign[key] !== campaign[key])) return this.load({ id, query });
    const rows = new Map([...(known?.rows ?? []), ...changes.rows.map((row) => [row.number, row])]);
    const arranged = arrange(rows, query);
    const curves = await server.get('curves', { id: arranged.shown.map(attemptOf).filter(Boolean).join() });
    return { campaign, rows, curves, ...arranged };
  },

  draw({ campaign, rows, curves, swept, columns, skip, shown }, { query }) {
    const colourable = [...swept.keys()].filter((key) => swept.get(key).length <= COLOURS);
    const key = query.colour === '#' ? null : colourable.includes(query.colour) ? query.colour : colourable[0];
    const colourOf = (row) => colour(key ? swept.get(key).indexOf(setting(row, key)) : row.number - 1);
    const lines = shown.filter((row) => curves[attemptOf(row)]).map((row) => ({
      curves: curves[attemptOf(row)],
      colour: colourOf(row),
      label: [`#${row.number}`, ...[...swept.keys()].map((each) => `${each}=${setting(row, each)}`)].join(' '),
      faint: this.pointedAt !== null && this.pointedAt !== row.number,
    }));
    const swatch = (background) => h('i.swatch', { style: { background } });
    const point = (number) => () => {
      this.pointedAt = number;
      redraw();
    };
    const numbered = { ...columns[0], cell: (row) => [swatch(colourOf(row)), row.number] };
    const counts = ['running', 'queued', 'failed', 'stopped'].filter((status) => campaign[status]).map((status) => `${count(campaign[status])} ${status}`);
    return [
      heading(`Campaign ${campaign.name}`, badge(campaign.status)),
      h('div.card.padded', null, progress(campaign),
        h('p', null, h('b', null, `${count(campaign.completed)} of ${plural(campaign.total, 'run')} completed`), [...counts, timeLeft(campaign)].filter(Boolean).map((text) => ` · ${text}`)),
        campaign.mixed.length > 0 && h('p', null, `Not all runs are of the same experiment. They differ in ${campaign.mixed.join(', ')}.`),
        campaign.reason && h('p.quiet', null, prose(sentence(campaign.reason)))),
      facts([['App', campaign.app], ['Owner', campaign.owner], ['Began', clock(campaign.created_at)], ['FAB', h('span.id', null, campaign.fab_hash.slice(0, 8))]]),
      section('Curves',
        lines.length > 0 && colourable.length > 0 && h('div.toolbar', null,
          h('div.legend', null, h('span.quiet', null, 'Colour by'), chips('colour', [...colourable.map((each) => [each, each]), ['#', 'run']], key ?? '#')),
          key && h('div.legend', null, swept.get(key).map((value, at) => h('span', null, swatch(colour(at)), `${key} = ${value ?? 'none'}`)))),
        charts(lines, 'The app\'s figures appear here, one curve for each run in the table below.')),
      section('Results',
        table([numbered, ...columns.slice(1)], shown, (row) => ({ onmouseenter: point(row.number), onmouseleave: point(null) })),
        numberedPager(skip, RUNS_ON_PAGE, rows.size),
        h('footer', null,
          h('span.quiet', null, `Figures are the last of each run's last training. * is ${UMBEL_MEAN}.`),
          h('button.button', { type: 'button', onclick: () => saveCsv(campaign.name).catch(fail) }, 'Download CSV'))),
    ];
  },
};
