// The tables of a campaign's page.

const umbelMark = (key) => (isWeight(key) ? ' (sum)' : ' *');

/** Names the round that a figure is from, unless that is the run's last. */
const earlierRound = ({ rounds }, key) => rounds[key] < Math.max(...Object.values(rounds)) && ` (round ${rounds[key]})`;

/** Beside what a table needs, each has an `id` and a `value` to sort by. */
function resultColumns(rows, swept, metrics, hasSimulatedTime) {
  const column = (id, name, kind, value, show = (known) => known ?? '–') => ({ id, name, kind, value, cell: (row) => show(value(row), row) });
  return [
    column('number', '#', 'number', (row) => row.number),
    ...[...swept.keys()].map((key) => column(`config:${key}`, key, 'name', (row) => setting(row, key))),
    column('status', 'Status', null, (row) => row.status, (status, row) => [runBadge(status), !row.listed && h('span.quiet', { title: 'The campaign\'s file no longer lists this run' }, ' unlisted')]),
    column('round', 'Round', 'number', (row) => (Object.keys(row.rounds).length ? Math.max(...Object.values(row.rounds)) : null)),
    ...metrics.map((key) => column(`metric:${key}`, key, 'number', (row) => row.metrics[key], (value, row) => h('span', { title: key in row.rounds ? `Round ${row.rounds[key]}` : null }, figure(value), row.umbel_means.includes(key) && umbelMark(key), earlierRound(row, key)))),
    ...(new Set(rows.map((row) => row.fingerprint).filter(Boolean)).size > 1 ? [column('fingerprint', 'Fingerprint', 'name', (row) => row.fingerprint?.slice(0, 8))] : []),
    column('time', hasSimulatedTime ? 'Real time' : 'Time', 'number', (row) => row.seconds, (seconds) => (isMissing(seconds) ? '–' : span(seconds * 1000))),
    column('attempts', 'Attempts', 'number', (row) => row.attempts.length),
    ...(rows.some((row) => !isMissing(row.resumed_after)) ? [column('resumed', 'Resumed after', 'number', (row) => row.resumed_after)] : []),
    column('run', 'Run', null, (row) => row.attempts.at(-1), (id) => (id ? runLink(id) : '–')),
    column('details', 'Details', 'text', (row) => row.details, (text) => h('span.clamp', { title: text }, text)),
  ];
}

/** Puts the rows in the order that the address asks for, and makes the headers links that change it. */
function sortBy(columns, rows, query) {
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
}

function meanColumns(groups, keys, metrics) {
  const mean = (key) => (group) => {
    if (!group.mean || !Object.hasOwn(group.mean.metrics, key)) return '–';
    const [value, spread, remark] = group.mean.metrics[key];
    return [figure(value), spread !== null && h('span.quiet', null, ` ± ${figure(spread)}`), remark.replace(/^\*/, ' *')];
  };
  const isMixed = new Set(groups.map((group) => group.fingerprint)).size > 1;
  return [
    ...keys.map((key) => ({ name: key, kind: 'name', cell: (group) => setting(group, key) ?? '–' })),
    ...(isMixed ? [{ name: 'Fingerprint', kind: 'name', cell: (group) => group.fingerprint?.slice(0, 8) }] : []),
    { name: 'n', kind: 'number', cell: (group) => group.rows.length },
    ...metrics.map((key) => ({ name: key, kind: 'number', cell: mean(key) })),
  ];
}

/** A mean has no room for what each run's own row says. */
function poolingNotes(groups) {
  const rows = groups.flatMap((group) => group.rows);
  const note = (some, what) => some.length > 0 && h('p.quiet', null, `These means count ${plural(some.length, 'run')} ${what}, such as #${some[0].number}.`);
  return [note(rows.filter((row) => !row.listed), 'that the campaign no longer lists'), note(rows.filter((row) => row.details), 'with a caveat')];
}

/** They have no figures, and are in no mean. */
function unsoundTable(rows, swept) {
  return table([
    { name: '#', kind: 'number', cell: (row) => row.number },
    { name: 'Config', cell: (row) => labelOf(row, [...swept.keys()]) },
    { name: 'Status', cell: (row) => badge(row.status) },
    { name: 'Run', cell: (row) => (row.attempts.length ? runLink(row.attempts.at(-1)) : '–') },
    { name: 'Details', kind: 'text', cell: (row) => h('span.clamp', { title: row.details }, row.details) },
  ], rows);
}
