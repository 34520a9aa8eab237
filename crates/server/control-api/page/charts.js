// Metric curves, and the strip of a node's history.

const UMBEL_MEAN = 'Umbel\'s own mean over the collected replies, weighted by num-examples where all sent that';
const isWeight = (key) => /\.num[-_]examples( \(training \d+\))?$/.test(key);

/** The server's points, as `plot` takes them. */
const pointsOf = (curve) => curve.map(([round, value, isUmbelMean, spread]) => ({ round, value, isUmbelMean, ...(!isMissing(spread) && { spread }) }));

function save(name, type, content) {
  h('a', { href: URL.createObjectURL(new Blob([content], { type })), download: name }).click();
}

function chart(key, lines) {
  const isLog = Boolean(route().query.log);
  const drawn = plot(key, lines, { isLog, width: innerWidth < 700 ? 340 : 400 });
  const isMarked = !isWeight(key) && lines.some((line) => line.points.some((point) => point.isUmbelMean));
  const saveSvg = () => {
    const svg = plot(isMarked ? `${key} (Umbel's mean)` : key, lines.map((line) => ({ ...line, isFaint: false })), { isLog, width: 520, isForPaper: true });
    save(`${key}.svg`, 'image/svg+xml', new XMLSerializer().serializeToString(svg));
  };
  const gaps = lines.some((line) => line.points.some(({ value }) => value === null || (isLog && value <= 0)));
  return h('figure.chart', null,
    h('figcaption', null,
      h('span', null, key, isWeight(key) && lines.some((line) => line.points.some((point) => point.isUmbelMean)) && ' (sum)', isMarked && h('span.quiet', { title: UMBEL_MEAN }, ' *')),
      lines.length === 1 && h('b', null, figure(lines[0].points.at(-1).value)),
      drawn && h('button.button', { type: 'button', onclick: saveSvg, 'aria-label': `Save ${key} as SVG` }, 'SVG')),
    drawn,
    gaps && h('p.quiet', null, `Values that are not ${isLog ? 'finite and positive' : 'finite'} are left out.`));
}

const scaleChips = () => h('div.legend', null, h('span.quiet', null, 'Scale'), chips('log', [[null, 'linear'], ['1', 'log']]));

/** Without a choice, counts of examples are left out. */
function usualMetrics(all) {
  return all.every(isWeight) ? all : all.filter((key) => !isWeight(key));
}

/** One chart for each metric. Each line has `curves` by metric, beside what `plot` needs. */
function charts(all, whenNone, choose = usualMetrics) {
  const keys = choose([...new Set(all.flatMap((line) => Object.keys(line.curves)))].sort(naturally));
  if (!keys.length) return empty('No metrics yet', whenNone);
  const lines = (key) => all.filter((line) => line.curves[key]?.length).map((line) => ({ ...line, points: line.curves[key] }));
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
