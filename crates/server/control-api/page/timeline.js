// A run's rounds, as a row of bars for each node.

const PHASES = ['waiting', 'download', 'compute', 'upload'];
const STRAGGLER_FACTOR = 1.5;

/** The phases that a message went through, each with its start and end. */
function phasesOf(bar) {
  const begun = bar.starts.map((start, at) => ({ name: PHASES[at], start })).filter(({ start }) => start !== null);
  return begun.map((phase, at) => ({ ...phase, end: begun[at + 1]?.start ?? bar.end }));
}

function timeline({ rows, nodes, median, earlier, simulated, has_devices: hasDevices }, whenNone) {
  const { before } = route().query;
  if (!rows.length) return empty('No rounds yet', whenNone);
  const bars = rows.flatMap((row) => row.bars);
  const start = bars.reduce((least, bar) => Math.min(least, bar.starts[0]), Infinity);
  const length = bars.reduce((most, bar) => Math.max(most, bar.end), start + 1) - start;
  const between = (from, to) => ({ left: percent((from - start) / length), width: percent(Math.max(0, to - from) / length) });

  const firstBars = new Map();
  for (const bar of [...bars].sort((a, b) => a.starts[0] - b.starts[0])) {
    const key = `${bar.training} ${bar.round}`;
    if (!firstBars.has(key)) firstBars.set(key, bar);
  }
  const marks = [...firstBars.values()].map(({ round, starts: [from] }, at, all) => h('span.mark', { style: between(from, all[at + 1]?.starts[0] ?? start + length), title: `round ${round}` }, round));

  const drawBar = (bar) => {
    const phases = phasesOf(bar);
    const parts = phases.map((phase) => `${phase.name} ${span(phase.end - phase.start)}`).join(', ');
    const title = `Round ${bar.round}, ${bar.type}: ${bar.outcome}\n${parts}\n${bar.cause}`.trim();
    const hasFailed = ['failed', 'app-error'].includes(bar.outcome);
    return [
      phases.map((phase) => h('i', { 'data-phase': phase.name, 'data-outcome': bar.outcome, title, style: between(phase.start, phase.end) })),
      bar.outcome === 'dropped-out' && h('i', { 'data-phase': 'dropout', title, style: between(bar.end, bar.end) }),
      hasFailed && h('i', { 'data-phase': 'error', title, style: between(bar.end, bar.end) }),
    ];
  };
  const drawRow = (row) => {
    const factor = row.took / Math.max(1, median);
    const isSlow = factor >= STRAGGLER_FACTOR && row.took - median > 1000;
    return h(isSlow ? 'div.lane.straggler' : 'div.lane', null,
      simulated ? h('span.clip', null, nodeName(row)) : h('a.clip', { href: `#/nodes/${row.id}`, title: row.name ?? row.id }, nodeName(row)),
      h('div.track', null, row.bars.map(drawBar)),
      h('span.took', null, span(row.took), isSlow && h('b', null, ` ${factor.toFixed(1)}× median`)));
  };
  const shown = nodes > rows.length ? `The ${rows.length} slowest of ${count(nodes)} nodes` : 'Slowest node first';
  return h('div.card.timeline', null,
    h('div.lane', null, h('span.quiet', null, 'Round'), h('div.marks', null, marks), h('span.quiet.took', null, hasDevices ? 'Total, simulated' : 'Total')),
    rows.map(drawRow),
    h('footer', null,
      h('div.legend', null, [...PHASES, ...(hasDevices ? ['dropout'] : []), 'error'].map((name) => h('span', null, h('i', { 'data-phase': name }), name))),
      h('span.quiet', null, `${shown}, over ${span(length)}${hasDevices ? ' of simulated time' : ''}`),
      pager(earlier !== null && ['Earlier rounds', { before: earlier }], before && ['Latest', { before: null }])));
}
