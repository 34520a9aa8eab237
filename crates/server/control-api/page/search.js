// A search's objective against each key that it draws. A trial is the runs that differ only in `seed`.

/** How a trial's dot looks, and what the legend calls it. */
const FATES = {
  pruned: { legend: 'pruned, as of an earlier round', paint: { 'fill-opacity': 0 } },
  unfinished: { legend: 'paused or running, so far', paint: { 'fill-opacity': 0.3, 'stroke-opacity': 0.3 } },
  completed: { legend: 'completed', paint: {} },
};
const FATE_OF = { pruned: 'pruned', paused: 'unfinished', running: 'unfinished', completed: 'completed' };

/** Each trial has the mean of the runs that came furthest, so no mean mixes completed runs with others. */
function trialsOf(rows, keys, metric) {
  const scored = rows.filter((row) => FATE_OF[row.status] && Object.hasOwn(row.metrics, metric));
  const progressOf = (row) => (row.status === 'completed' ? Infinity : row.rounds[metric]);
  return groupBy(scored, (row) => [row.fingerprint, keys.map((key) => setting(row, key))]).map((all) => {
    const [, furthest] = extent(all.map(progressOf));
    const own = all.filter((row) => progressOf(row) === furthest);
    const values = own.map((row) => row.metrics[metric]);
    const value = values.includes(null) ? null : values.reduce((sum, each) => sum + each) / values.length;
    return { config: own[0].config, fate: FATE_OF[own[0].status], status: own[0].status, rows: own, value };
  });
}

/** Each dot has a `setting`, a `value`, a `colour`, a `fate` and a `label`. Gives null if none can be drawn. */
function scatter(name, key, all, legend, { isLog, width, isForPaper }) {
  const dots = all.filter(({ value }) => canDraw(value, isLog));
  if (!dots.length) return null;
  const axis = keyAxis(key, [...new Set(all.map((dot) => dot.setting))].sort(byValue), width);
  const { x, y, palette, draw } = frame(name, dots.map(({ value }) => value), axis, { isLog, width, isForPaper });
  // Within a category, the searches stand side by side.
  const colours = [...new Set(dots.map((dot) => dot.colour))].sort(byValue);
  const step = Math.min(10, ((axis.slot ?? 0) * width * 0.5) / colours.length);
  const shift = (dot) => step * (colours.indexOf(dot.colour) - (colours.length - 1) / 2);
  const layers = Object.keys(FATES).map((fate) => dots.filter((dot) => dot.fate === fate).map((dot) => h(`circle.${fate}`,
    { ...dotStyle(dot, palette), cx: (Number(x(dot.setting)) + shift(dot)).toFixed(1), cy: y(dot.value) }, h('title', null, dot.label))));
  return draw(`${name} by ${key}`, layers, legend.map((entry) => [h('circle', { ...dotStyle(entry, palette), cx: 22, cy: -4 }), entry.label]));
}

function dotStyle({ colour: index, fate }, palette) {
  const paint = palette.series[index % COLOURS];
  return { r: 4, fill: paint, stroke: paint, 'stroke-width': 1.5, ...FATES[fate].paint };
}

function searchSection({ objective, keys: drawn }, all, { rows, swept }, query) {
  const [, direction, metric] = objective.match(/^(min|max):(.*)$/s);
  const keys = [...swept.keys()].filter((key) => key !== 'seed');
  const trials = trialsOf(rows, keys, metric);
  if (!trials.length) return section('Search', empty('No results yet', 'The objective appears here when a run has reported it.'));

  // Each combination of the other keys has a search of its own. While the colours suffice, a filter does not change them.
  const fixed = keys.filter((key) => !drawn.includes(key));
  const inOrder = (a, b) => fixed.reduce((order, key) => order || byValue(setting(a, key), setting(b, key)), 0);
  const searchesOf = (things) => [...new Set(things.toSorted(inOrder).map((thing) => labelOf(thing, fixed)))];
  const [every, searches] = [searchesOf(all), searchesOf(trials)];
  const colourOf = (search) => (every.length <= COLOURS ? every : searches).indexOf(search);
  const fates = Object.keys(FATES).reverse().filter((fate) => trials.some((trial) => trial.fate === fate));
  const legend = [
    ...(fixed.length ? searches.map((label) => ({ label, colour: colourOf(label), fate: 'completed' })) : []),
    ...(fates.join() === 'completed' ? [] : fates.map((fate) => ({ label: FATES[fate].legend, colour: fixed.length ? GREY : 0, fate }))),
  ];
  const dots = trials.map((trial) => {
    const rounds = [...new Set(extent(trial.rows.map((row) => row.rounds[metric])))].join('–');
    const label = `${labelOf(trial, keys)}: ${figure(trial.value)} in round ${rounds} (n=${trial.rows.length}, ${trial.status})`;
    return { ...trial, label, colour: colourOf(labelOf(trial, fixed)) };
  });

  const isLog = Boolean(query['search-log']);
  const isMarked = !isWeight(metric) && trials.some((trial) => trial.rows.some((row) => row.umbel_means.includes(metric)));
  const chartOf = (key) => {
    const own = dots.map((dot) => ({ ...dot, setting: setting(dot, key) }));
    return chartCard(`${metric} by ${key}`, [metric, isMarked && h('span.quiet', { title: UMBEL_MEAN }, ' *'), ` by ${key}`],
      (size) => scatter(isMarked && size.isForPaper ? `${metric} (Umbel's mean)` : metric, key, own, legend, { isLog, ...size }));
  };
  const hidden = dots.filter(({ value }) => !canDraw(value, isLog)).length;
  return section('Search',
    h('div.toolbar.controls', null, scaleChips('search-log')),
    h('div.legend.series', null, legend.map((entry) => h('span', null,
      h('svg.dot', { viewBox: '-5 -5 10 10' }, h('circle', dotStyle(entry, ON_PAGE))), entry.label))),
    h('div.charts', null, drawn.map(chartOf)),
    h('p.quiet', null, `A dot is one config's last ${metric}${swept.has('seed') ? ', as the mean over its seeds' : ''}. ${direction === 'min' ? 'Lower' : 'Higher'} is better.`,
      hidden > 0 && ` Left out: ${plural(hidden, 'config')} whose value is not ${isLog ? 'finite and positive' : 'finite'}.`,
      searches.length > COLOURS && ` The colours repeat after ${COLOURS} searches; choose some under Show.`));
}
