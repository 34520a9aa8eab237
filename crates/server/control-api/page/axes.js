// What a chart has along its bottom. An axis has a `title`, `marks` with a value and a label each,
// and `shareOf`, which places a value between 0 at the left edge and 1 at the right.

/** A `choice` with more options than fit gets shorter labels, down to this many letters. */
const LEAST_LETTERS = 4;

/** Each unit has a name, a size, and the largest value that it is used for. */
const TIME_UNITS = [['ms', 0.001, 1], ['s', 1, 180], ['min', 60, 3 * 3600], ['h', 3600, 4 * 86400], ['days', 86400, Infinity]];
const BYTE_UNITS = ['B', 'kB', 'MB', 'GB', 'TB'].map((name, power, all) => [name, 1000 ** power, power + 1 < all.length ? 2 * 1000 ** (power + 1) : Infinity]);

const shareBetween = (low, high) => (value) => (high > low ? (value - low) / (high - low) : 0.5);

const BY_ROUND = {
  name: 'round',
  axis: (first, last) => ({
    title: 'round',
    marks: ticks(first, last, 1).filter((round) => round >= first && round <= last).map((round) => [round, round]),
    shareOf: shareBetween(first, last),
  }),
};

/** It starts at zero, where the training began. */
const costAxis = (title, units) => (_, most) => {
  const [unit, size] = units.find(([, , limit]) => most <= limit);
  const marks = ticks(0, most / size).filter((value) => value * size <= most).map((value) => [value * size, tickLabel(value)]);
  return { title: `${title} (${unit})`, marks, shareOf: shareBetween(0, most) };
};

/** What curves can be drawn over, by the setting `x`. `key` names the running total among a line's curves. */
function measures(isSimulated) {
  const time = isSimulated ? 'simulated time' : 'time';
  return new Map([
    ['time', { key: '#seconds', name: time, axis: costAxis(time, TIME_UNITS), describe: (seconds) => `${span(seconds * 1000)}${isSimulated ? ' simulated' : ''}` }],
    ['bytes', { key: '#bytes', name: 'bytes', axis: costAxis('bytes sent and received', BYTE_UNITS), describe: bytes }],
  ]);
}

const isTotal = (key) => [...measures().values()].some((measure) => measure.key === key);

/** The measure that the address asks for, and the links that choose among those that the lines have. */
function chooseMeasure(lines, isSimulated) {
  const known = new Map([...measures(isSimulated)].filter(([, { key }]) => lines.some((line) => line.curves[key])));
  const chosen = known.has(route().query.x) ? route().query.x : null;
  const choices = [[null, 'rounds'], ...[...known].map(([value, { name }]) => [value, name])];
  return { measure: known.get(chosen) ?? BY_ROUND, chooser: known.size > 0 && labelled('X-axis', chips('x', choices, chosen)) };
}

/** Gives each point of a curve its `place` on the axis, which is missing if the cost of its round is not known. */
function placed(curves, key, measure) {
  if (measure === BY_ROUND) return curves[key].map((point) => ({ ...point, place: point.round }));
  // The totals are those of the last training, and an earlier one counts its rounds anew.
  const totals = / \(training \d+\)$/.test(key) ? [] : curves[measure.key] ?? [];
  const byRound = new Map(totals.map(({ round, value }) => [round, value]));
  return curves[key].map((point) => ({ ...point, place: byRound.get(point.round) }));
}

/** For a config key's values, which are text. Numbers get a log scale if the largest is over 20 times the smallest. */
function keyAxis(key, values, width) {
  if (values.some((value) => !value?.trim() || !Number.isFinite(Number(value)))) {
    const letters = Math.max(LEAST_LETTERS, Math.floor((0.8 * width) / values.length / LETTER_WIDTH) - 1);
    const every = Math.ceil((values.length * letters * LETTER_WIDTH) / (0.8 * width));
    const clipped = (text) => (text.length > letters ? `${text.slice(0, letters - 1)}…` : text);
    const marks = values.filter((_, at) => at % every === 0).map((value) => [value, clipped(value ?? 'none')]);
    return { title: key, marks, shareOf: (value) => (values.indexOf(value) + 0.5) / values.length, slot: 1 / values.length };
  }
  const [low, high] = extent(values.map(Number));
  const isLog = low > 0 && high > 20 * low;
  const all = isLog ? logTicks(low, high) : ticks(low, high, values.every((value) => Number.isInteger(Number(value))) ? 1 : 0);
  const scaled = isLog ? Math.log10 : Number;
  const shareOf = shareBetween(scaled(all[0]), scaled(all.at(-1)));
  // The margin keeps the dots off the labels at the left.
  return { title: isLog ? `${key} (log scale)` : key, marks: all.map((value) => [value, tickLabel(value)]), shareOf: (value) => 0.03 + 0.94 * shareOf(scaled(value)) };
}
