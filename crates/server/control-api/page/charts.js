// Metric curves, and the strip of a node's history.

const UMBEL_MEAN = 'Umbel\'s own mean over the collected replies, weighted by num-examples where all sent that';
const isWeight = (key) => /\.num[-_]examples( \(training \d+\))?$/.test(key);

/** The server's points, as `plot` takes them. */
const pointsOf = (curve) => curve.map(([round, value, isUmbelMean, spread]) => ({ round, value, isUmbelMean, ...(!isMissing(spread) && { spread }) }));

function save(name, type, content) {
  h('a', { href: URL.createObjectURL(new Blob([content], { type })), download: name }).click();
}

/** `draw` gives the SVG for a `width`, and perhaps `isForPaper`, or null. */
function chartCard(name, caption, draw, { last, notes } = {}) {
  const drawn = draw({ width: innerWidth < 700 ? 340 : 400 });
  const saveSvg = () => save(`${name}.svg`, 'image/svg+xml', new XMLSerializer().serializeToString(draw({ width: 520, isForPaper: true })));
  return h('figure.chart', null,
    h('figcaption', null,
      h('span', null, caption),
      last && h('b', null, last),
      drawn && h('button.button', { type: 'button', onclick: saveSvg, 'aria-label': `Save ${name} as SVG` }, 'SVG')),
    drawn,
    notes?.filter(Boolean).map((note) => h('p.quiet', null, note)));
}

function chart(key, lines, measure) {
  const isLog = Boolean(route().query.log);
  const has = (isSuch) => lines.some((line) => line.points.some(isSuch));
  const isComputed = has((point) => point.isUmbelMean);
  const isMarked = isComputed && !isWeight(key);
  const draw = (size) => (size.isForPaper
    ? plot(isMarked ? `${key} (Umbel's mean)` : key, lines.map((line) => ({ ...line, isFaint: false })), { measure, isLog, ...size })
    : plot(key, lines, { measure, isLog, ...size }));
  return chartCard(key, [key, isComputed && (isMarked ? h('span.quiet', { title: UMBEL_MEAN }, ' *') : ' (sum)')], draw, {
    last: lines.length === 1 && figure(lines[0].points.at(-1).value),
    notes: [
      has(({ value }) => !canDraw(value, isLog)) && `Values that are not ${isLog ? 'finite and positive' : 'finite'} are left out.`,
      has(({ place }) => isMissing(place)) && `Rounds with no record of their ${measure.name} are left out.`,
    ],
  });
}

const scaleChips = (setting = 'log') => labelled('Scale', chips(setting, [[null, 'linear'], ['1', 'log']]));

/** Without a choice, counts of examples are left out. */
function usualMetrics(all) {
  return all.every(isWeight) ? all : all.filter((key) => !isWeight(key));
}

/** One chart for each metric. Each line has `curves` by metric, beside what `plot` needs. */
function charts(all, measure, whenNone, choose = usualMetrics) {
  const keys = choose([...new Set(all.flatMap((line) => Object.keys(line.curves)))].filter((key) => !isTotal(key)).sort(naturally));
  if (!keys.length) return empty('No metrics yet', whenNone);
  const lines = (key) => all.filter((line) => line.curves[key]?.length).map((line) => ({ ...line, points: placed(line.curves, key, measure) }));
  return h('div.charts', null, keys.map((key) => chart(key, lines(key), measure)));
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
