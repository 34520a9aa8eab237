// Metric curves, and the strip of a node's history.

const UMBEL_MEAN = 'Umbel\'s own mean over the collected replies, weighted by num-examples where all sent that';
const COLOURS = 8;
const colour = (index) => `var(--series-${index % COLOURS})`;

/** Round values that cover a range. */
function ticks(low, high, leastStep = 0) {
  const rough = Math.max((high - low || Math.abs(high) || 1) / 4, leastStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / step);
  const length = Math.min(8, Math.max(2, Math.ceil(high / step) - first + 1));
  return Array.from({ length }, (_, at) => Number(((first + at) * step).toPrecision(12)));
}

const tickLabel = (value) => (value && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e6) ? value.toExponential() : String(value));

/** Each line has `points` of round, value and whether that is Umbel's mean, a `label` and a `colour`, and may be `faint`. */
function chart(key, lines) {
  const points = lines.flatMap((line) => line.points).filter(([, value]) => value !== null);
  if (!points.length) return h('figure.chart', null, h('figcaption', null, key), h('p.quiet', null, 'No value is finite.'));
  const extent = (axis) => [Math.min, Math.max].map((pick) => points.reduce((best, point) => pick(best, point[axis]), points[0][axis]));
  const [firstRound, lastRound] = extent(0);
  const rows = ticks(...extent(1));
  const columns = ticks(firstRound, lastRound, 1).filter((round) => round >= firstRound && round <= lastRound);
  const x = (round) => (lastRound > firstRound ? (round - firstRound) / (lastRound - firstRound) : 0.5);
  const y = (value) => 1 - (value - rows[0]) / (rows.at(-1) - rows[0]);
  const place = ([round, value]) => `${(1000 * x(round)).toFixed(1)} ${(1000 * y(value)).toFixed(1)}`;

  const drawn = lines.map((line) => {
    const finite = line.points.filter(([, value]) => value !== null);
    const [round, value] = line.points.at(-1);
    const shared = { stroke: line.colour, opacity: line.faint ? 0.12 : null };
    const tip = () => h('title', null, `${line.label}: ${figure(value)} in round ${round}`);
    return finite.length > 0 && [
      h('path.curve', { ...shared, d: `M${finite.map(place).join('L')}` }, tip()),
      h('path.dots', { ...shared, d: finite.slice(lines.length === 1 && finite.length < 30 ? 0 : -1).map((point) => `M${place(point)}h0`).join('') }, tip()),
    ];
  });
  const latest = lines.length === 1 && h('b', null, figure(lines[0].points.at(-1)[1]));
  return h('figure.chart', null,
    h('figcaption', null, h('span', null, key, lines.some((line) => line.points[0][2]) && h('span.quiet', { title: UMBEL_MEAN }, ' *')), latest),
    h('div.plot', null,
      rows.map((value) => h('div.rule', { style: { top: percent(y(value)) } }, h('span', null, tickLabel(value)))),
      columns.map((round) => h('span.round', { style: { left: percent(x(round)) } }, round)),
      h('svg', { viewBox: '0 0 1000 1000', preserveAspectRatio: 'none', role: 'img', 'aria-label': `${key} by round` }, drawn)));
}

/** One chart for each metric. Each run has `curves` by metric, beside what a line has. */
function charts(runs, whenNone) {
  const isWeight = (key) => /\.num[-_]examples( \(training \d+\))?$/.test(key);
  const all = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].sort(naturally);
  const keys = all.every(isWeight) ? all : all.filter((key) => !isWeight(key));
  if (!keys.length) return empty('No metrics yet', whenNone);
  const lines = (key) => runs.filter((run) => key in run.curves).map((run) => ({ ...run, points: run.curves[key] }));
  return h('div.charts', null, keys.map((key) => chart(key, lines(key))));
}

const isDown = (state) => state === 'offline' || state === 'stalled';

/** The last `length` milliseconds. Even a short drop is wide enough to see. */
function strip(history, length) {
  const start = server.now - length;
  const spells = history
    .map((change, at) => ({ ...change, end: history[at + 1]?.at ?? server.now }))
    .filter((spell) => spell.end > start);
  const drops = spells.filter((spell, at) => isDown(spell.state) && !isDown(spells[at - 1]?.state)).length;
  const pieces = spells.map(({ state, cause, at, end }) => h('i', {
    'data-tone': ['ready', 'busy', 'lingering'].includes(state) ? 'good' : TONES[state],
    title: `${state} at ${clock(at)}: ${cause}`,
    style: { right: percent((server.now - end) / length), width: percent((end - Math.max(at, start)) / length) },
  }));
  return h('div.history', null,
    h('div.strip', { role: 'img', 'aria-label': `${plural(drops, 'drop')} in ${span(length)}` }, pieces),
    h('span.drops', null, drops > 0 && plural(drops, 'drop')));
}

/** The shortest usual time that holds all of the histories, up to a week. */
function stripLength(histories) {
  const oldest = Math.min(server.now, ...histories.map((history) => history[0]?.at ?? Infinity));
  const lengths = [1, 5, 15, 60, 360, 1440, 10080].map((minutes) => minutes * 60000);
  return lengths.find((length) => length >= server.now - oldest) ?? lengths.at(-1);
}
