// Lines and bands as one SVG, which is both what the page shows and what a reader saves.

/** A saved chart has no style sheet, and goes on white paper. */
const ON_PAPER = {
  series: ['#2a6fdb', '#e07b10', '#1a9668', '#c8407f', '#7b55cf', '#1498b0', '#927a12', '#66707a'],
  ink: '#1b211d',
  rule: '#e0e4df',
};
const ON_PAGE = { series: ON_PAPER.series.map((_, at) => `var(--series-${at})`), ink: 'var(--quiet)', rule: 'var(--line)' };
const COLOURS = ON_PAPER.series.length;
const colour = (index) => ON_PAGE.series[index % COLOURS];
const DASHES = [null, '7 4', '1 4', '9 4 1 4', '14 4', '4 8'];
const LEGEND_ROW = 17;
/** Of a letter, on average. */
const LETTER_WIDTH = 6.6;

const tidy = (value) => Number(value.toPrecision(12));
const tickLabel = (value) => (value && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e6) ? value.toExponential() : String(value));

/** Round values that cover a range. */
function ticks(low, high, leastStep = 0) {
  const rough = Math.max((high - low || Math.abs(high) || 1) / 5, leastStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / step);
  const length = Math.min(9, Math.max(2, Math.ceil(high / step) - first + 1));
  return Array.from({ length }, (_, at) => tidy((first + at) * step));
}

function logTicks(low, high) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const every = Math.ceil(Math.max(1, last - first) / 6);
  const powers = Array.from({ length: Math.ceil(Math.max(1, last - first) / every) + 1 }, (_, at) => first + at * every);
  const all = powers.flatMap((power) => (last - first <= 2 ? [1, 2, 5] : [1]).map((digit) => Number(`${digit}e${power}`)));
  const from = Math.max(0, all.findLastIndex((value) => value <= low));
  return all.slice(from, Math.max(from + 1, all.findIndex((value) => value >= high)) + 1);
}

const extent = (values) => [Math.min, Math.max].map((pick) => values.reduce((best, value) => pick(best, value)));
const canDraw = (value, isLog) => value !== null && (!isLog || value > 0);

/** Splits a curve at the points that cannot be drawn, so that no line bridges them. */
function stretches(points, isDrawn) {
  const all = [[]];
  for (const point of points) {
    if (isDrawn(point)) all.at(-1).push(point);
    else all.push([]);
  }
  return all.filter((stretch) => stretch.length);
}

function lineStyle({ colour: index, dash, isThin }, palette) {
  return {
    fill: 'none', stroke: palette.series[index % COLOURS], 'stroke-width': isThin ? 1 : 2,
    'stroke-dasharray': DASHES[(dash ?? 0) % DASHES.length], 'stroke-linecap': 'round', 'stroke-linejoin': 'round',
  };
}

/**
 * The axes of a chart that has room for these values. `x` and `y` give coordinates, and `draw` gives the SVG.
 * Its legend, which only paper has, is a list of symbols with their labels.
 */
function frame(name, values, axis, { isLog, width, isForPaper }) {
  const rows = (isLog ? logTicks : ticks)(...extent(values));
  const palette = isForPaper ? ON_PAPER : ON_PAGE;
  const left = (isForPaper ? 30 : 12) + LETTER_WIDTH * Math.max(...rows.map((value) => tickLabel(value).length));
  const [top, right, bottom] = [10, width - 14, Math.round(width * 0.46) + 10];
  const scaled = (value) => (isLog ? Math.log10(Math.max(value, rows[0])) : value);
  const x = (place) => (left + (right - left) * axis.shareOf(place)).toFixed(1);
  const y = (value) => (bottom - ((bottom - top) * (scaled(value) - scaled(rows[0]))) / (scaled(rows.at(-1)) - scaled(rows[0]))).toFixed(1);
  const text = (attributes, words) => h('text', { fill: palette.ink, ...attributes }, String(words));

  const draw = (description, content, legend) => {
    const legendTop = bottom + 54;
    const forPaper = isForPaper && [
      text({ transform: `translate(14 ${(top + bottom) / 2}) rotate(-90)`, 'text-anchor': 'middle' }, name),
      legend.map(([symbol, label], at) => h('g', { transform: `translate(${left} ${legendTop + at * LEGEND_ROW})` }, symbol, text({ x: 36 }, label))),
    ];
    const height = isForPaper ? legendTop + legend.length * LEGEND_ROW : bottom + 36;
    const fullWidth = isForPaper ? Math.max(width, ...legend.map(([, label]) => left + 40 + LETTER_WIDTH * label.length)) : width;
    return h('svg', {
      viewBox: `0 0 ${fullWidth} ${height}`, ...(isForPaper && { width: fullWidth, height }),
      'font-family': 'Helvetica, Arial, sans-serif', 'font-size': 12, role: 'img', 'aria-label': description,
    },
    rows.map((value) => [
      h('path', { d: `M${left} ${y(value)}H${right}`, stroke: palette.rule }),
      text({ class: 'tick', x: left - 7, y: Number(y(value)) + 4, 'text-anchor': 'end' }, tickLabel(value)),
    ]),
    axis.marks.map(([place, label]) => [
      h('path', { d: `M${x(place)} ${bottom}v4`, stroke: palette.ink, 'stroke-opacity': 0.4 }),
      text({ class: 'x-tick', x: x(place), y: bottom + 17, 'text-anchor': 'middle' }, label),
    ]),
    text({ x: (left + right) / 2, y: bottom + 33, 'text-anchor': 'middle' }, axis.title),
    content, forPaper);
  };
  return { x, y, palette, draw };
}

/**
 * Each line has a `label`, the number of its `colour`, and `points` with a `round`, a `place` in the `measure`, a `value`
 * and perhaps a `spread`. It may have the number of a `dash`, be `isThin`, `isPale` or `isFaint`, and share its `legend`
 * with other lines. Gives null if nothing can be drawn.
 */
function plot(name, lines, { measure, isLog, width, isForPaper }) {
  const isDrawn = ({ place, value }) => !isMissing(place) && canDraw(value, isLog);
  const points = lines.flatMap((line) => line.points).filter(isDrawn);
  if (!points.length) return null;
  const values = points.flatMap(({ value, spread = 0 }) => [value - spread, value, value + spread]).filter((value) => canDraw(value, isLog));
  const axis = measure.axis(...extent(points.map(({ place }) => place)));
  const { x, y, palette, draw } = frame(name, values, axis, { isLog, width, isForPaper });
  const path = (stretch, side = 0) => stretch.map(({ place, value, spread = 0 }) => `${x(place)} ${y(value + side * spread)}`);
  const opacity = (line) => (line.isFaint ? 0.12 : line.isPale ? 0.5 : null);

  const visible = lines.filter((line) => line.points.some(isDrawn));
  const bands = visible.map((line) => stretches(line.points, isDrawn).filter(([first]) => 'spread' in first).map((stretch) => h('path.band', {
    d: `M${[...path(stretch, 1), ...path(stretch, -1).reverse()].join('L')}Z`,
    fill: palette.series[line.colour % COLOURS], 'fill-opacity': line.isFaint ? 0.03 : 0.18,
  })));
  const curves = visible.map((line) => {
    const parts = stretches(line.points, isDrawn);
    const { round, place, value, spread } = line.points.at(-1);
    const cost = measure.describe && !isMissing(place) ? `, after ${measure.describe(place)}` : '';
    const dots = lines.length === 1 && line.points.length < 30 ? parts.flat() : parts.map((stretch) => stretch.at(-1));
    return h('g', { opacity: opacity(line) },
      h('title', null, `${line.label}: ${figure(value)}${spread ? ` ± ${figure(spread)}` : ''} in round ${round}${cost}`),
      h('path.curve', { ...lineStyle(line, palette), d: parts.map((stretch) => `M${path(stretch).join('L')}`).join('') }),
      dots.map((point) => h('circle', { cx: x(point.place), cy: y(point.value), r: line.isThin ? 2 : 3, fill: palette.series[line.colour % COLOURS] })));
  });
  const legend = [...new Map(lines.map((line, at) => [line.legend ?? at, line])).values()]
    .map((line) => [h('path', { ...lineStyle(line, palette), opacity: opacity(line), d: 'M0 -4h28' }), line.legend ?? line.label]);
  return draw(`${name} by ${measure.name}`, [bands, curves], legend);
}
