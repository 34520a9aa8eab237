// One campaign. A report is this page alone.

const RUNS_ON_PAGE = 50;
const GROUPS_ON_PAGE = 24;
const CURVES_AT_ONCE = 100;
const NUMBERS_AT_ONCE = 500;
/** A key with more values is filtered by the search alone. */
const MOST_CHIPS = 16;
const GREY = COLOURS - 1;

/** A queued run has the config of its next attempt, which need not be that of its last. */
const attemptOf = (row) => row.status !== 'queued' && row.attempts.at(-1);

/** Adds the curves of these runs to those that are known, by run. Only those of an ended attempt stay true. */
async function loadCurves(rows, known = new Map()) {
  const wanted = rows.filter((row) => attemptOf(row) && !known.get(attemptOf(row))?.isFinal);
  for (let at = 0; at < wanted.length; at += CURVES_AT_ONCE) {
    const some = wanted.slice(at, at + CURVES_AT_ONCE);
    const loaded = await server.get('curves', { id: some.map(attemptOf).join() });
    for (const row of some.filter((each) => attemptOf(each) in loaded)) {
      known.set(attemptOf(row), { isFinal: hasAttemptEnded(row), curves: mapValues(loaded[attemptOf(row)], pointsOf) });
    }
  }
  return known;
}

/** Gives each group the server's `mean`. Those that are known stay true for the same attempts. */
async function loadMeans(id, groups, known = []) {
  const attemptsOf = (group) => group.rows.map(attemptOf).join();
  const numbersOf = (group) => group.rows.map((row) => row.number).join();
  const means = new Map(known.map((group) => [attemptsOf(group), group.mean]));
  for (const group of groups) group.mean = means.get(attemptsOf(group));
  const wanted = groups.filter((group) => !group.mean);
  const atOnce = Math.ceil(NUMBERS_AT_ONCE / Math.max(1, ...wanted.map((group) => group.rows.length)));
  while (wanted.length) {
    const some = wanted.splice(0, atOnce);
    const loaded = await server.get('means', { id, groups: some.map(numbersOf).join(' ') });
    for (const group of some) group.mean = loaded[numbersOf(group)];
  }
}

/** What the address asks for of all the rows. */
function arrange(campaign, all, query) {
  const swept = sweptKeys(all);
  const rows = filtered(all.filter((row) => row.listed || !query.listed), swept, query.search);
  const over = averagedKeys(swept, query.over);
  const apart = [...swept.keys()].filter((key) => !over.includes(key));
  const metrics = [...new Set(all.flatMap((row) => Object.keys(row.metrics)))].sort(naturally);
  const chosen = listed('metrics').filter((key) => metrics.includes(key));
  const columns = resultColumns(all, swept, chosen.length ? chosen : metrics, campaign.has_simulated_time);
  const [sound, unsound] = [rows.filter((row) => !isUnsound(row)), rows.filter(isUnsound)];
  sortBy(columns, sound, query);
  const paged = (list, key, size) => {
    const skip = Number(query[key] ?? 0);
    return { shown: list.slice(skip, skip + size), pager: () => numberedPager(skip, size, list.length, key), total: list.length };
  };
  return {
    rows, swept, over, apart, metrics, chosen, columns, hasUnlisted: all.some((row) => !row.listed),
    drawn: campaign.search?.keys ?? [],
    // A chosen status stays on offer when its last run has moved on, so that it can be taken off.
    statuses: STATUSES.filter((status) => listed('status').includes(status) || all.some((row) => row.status === status)),
    runs: paged(sound, 'skip', RUNS_ON_PAGE),
    unsound: paged(unsound, 'failed-skip', RUNS_ON_PAGE),
    groups: paged(over.length ? groupsOf(sound, apart) : [], 'group', GROUPS_ON_PAGE),
  };
}

/** Colours tell the values of one key apart, and dashes those of the others. The seed comes last. */
function styling({ swept, over, apart, drawn }, all, chosen) {
  // The colours go to what tells searches apart, as in the charts of the objective.
  const rank = (key) => (isSeed(key) ? 2 : Number(drawn.includes(key)));
  const colourable = apart.filter((key) => swept.get(key).length <= COLOURS).sort((a, b) => rank(a) - rank(b));
  // Most runs of a search are pruned, and they would use up the dashes.
  const things = all.filter((thing) => !isHalted(thing));
  const isMixed = new Set(things.map((thing) => thing.fingerprint)).size > 1;
  const kindOf = (thing, key) => {
    const others = apart.filter((other) => other !== key && (over.length || !isSeed(other)));
    return [labelOf(thing, others), isMixed && thing.fingerprint?.slice(0, 8)].filter(Boolean).join(' ');
  };
  const kindsBy = (key) => [...new Set(things.map((thing) => kindOf(thing, key)))];
  // Unless the reader asks for it, no two means look alike.
  const usual = colourable.find((each) => !over.length || kindsBy(each).length <= DASHES.length);
  const key = chosen === '#' ? null : colourable.includes(chosen) ? chosen : usual;
  const kinds = key ? kindsBy(key) : [];
  const dashes = kinds.length > 1 && kinds.length <= DASHES.length ? kinds : [];
  const styleOf = (thing) => {
    if (isHalted(thing)) return { colour: key ? swept.get(key).indexOf(setting(thing, key)) : GREY };
    if (key) return { colour: swept.get(key).indexOf(setting(thing, key)), dash: Math.max(0, dashes.indexOf(kindOf(thing, key))) };
    return thing.rows ? { colour: things.indexOf(thing), dash: Math.floor(things.indexOf(thing) / COLOURS) } : { colour: thing.number - 1 };
  };
  const legend = [
    key && swept.get(key).map((value, at) => all.some((thing) => setting(thing, key) === value) && h('span', null, swatch(at), `${key} = ${value ?? 'none'}`)),
    dashes.map((label, dash) => h('span', null, h('svg.dash', { viewBox: '0 0 28 10' }, h('path', { ...lineStyle({ colour: GREY, dash }, ON_PAGE), d: 'M1 5h26' })), label)),
  ];
  return { colourable, key, styleOf, legend };
}

const swatch = (index) => h('i.swatch', { style: { background: colour(index) } });

function filters({ swept, metrics, statuses, hasUnlisted }, query) {
  const search = ({ target }) => location.replace(linkWith({ search: target.value, skip: null, group: null }));
  return (swept.size > 0 || metrics.length > 1) && section('Show', h('div.filters', null,
    [...swept].filter(([, values]) => values.length <= MOST_CHIPS).map(([key, values]) => labelled(key, toggles(`only.${key}`, values))),
    [...swept.values()].some((values) => values.length > MOST_CHIPS) && h('input', { type: 'search', value: query.search, placeholder: 'KEY=VALUE  ( / )', 'aria-label': 'Find runs', oninput: search }),
    (statuses.length > 1 || listed('status').length > 0) && labelled('Status', toggles('status', statuses)),
    hasUnlisted && labelled('Unlisted runs', chips('listed', [[null, 'show'], ['1', 'hide']])),
    metrics.length > 1 && h('details', { open: metrics.length <= MOST_CHIPS ? '' : null }, h('summary.quiet', null, 'Metrics'), toggles('metrics', metrics))));
}

function overview(campaign) {
  const counts = STATUSES.filter((status) => status !== 'completed' && campaign[status]).map((status) => `${count(campaign[status])} ${status}`);
  return [
    heading(`Campaign ${campaign.name}`, badge(campaign.status)),
    h('div.card.padded', null, progress(campaign),
      h('p', null, h('b', null, `${count(campaign.completed)} of ${plural(campaign.total, 'run')} completed`), [...counts, timeLeft(campaign)].filter(Boolean).map((text) => ` · ${text}`)),
      campaign.mixed.length > 0 && h('p', null, `Not all runs are of the same experiment. They differ in ${campaign.mixed.join(', ')}.`),
      campaign.mixed_packages.length > 0 && h('p', null, `Runs of one fingerprint imported different versions of ${campaign.mixed_packages.join(', ')}.`),
      campaign.carried_files && h('p', null, `The runs may not be independent: some read ${campaign.carried_files} as another run left it, and changed it.`),
      campaign.reason && h('p.quiet', null, prose(sentence(campaign.reason)))),
    facts([['App', campaign.app], ['Owner', campaign.owner], ['Began', clock(campaign.created_at)], ['FAB', h('span.id', null, campaign.fab_hash.slice(0, 8))]]),
  ];
}

const campaignPage = {
  title: ({ campaign }) => `Campaign ${campaign.name}`,
  /** The number of the run, or the id of the group, whose row the pointer is on. */
  pointedAt: null,

  async load({ id, query }, known) {
    const changes = await server.get('campaign', { id, after: known?.campaign.cursor });
    const { campaign } = changes;
    // A changed file can take runs away, which no list of changes shows.
    if (known && ['total', 'created_at'].some((key) => known.campaign[key] !== campaign[key])) return this.load({ id, query });
    const rows = new Map([...(known?.rows ?? []), ...changes.rows.map((row) => [row.number, row])]);
    const view = arrange(campaign, [...rows.values()], query);
    // Until a run has completed there is no mean, and a run that is in progress, paused or pruned is in none.
    const alone = view.runs.shown.filter((row) => !view.over.length || row.status === 'running' || isHalted(row));
    const unsound = query.failed ? view.unsound.shown : [];
    await loadMeans(id, view.groups.shown, known?.view.groups.shown);
    const curves = await loadCurves([...alone, ...unsound], known?.curves);
    return { campaign, rows, curves, view, alone, unsound };
  },

  lines({ curves, view: { swept, over, apart, groups }, alone, unsound, campaign }, { styleOf, key }) {
    const curvesOf = (row) => curves.get(attemptOf(row))?.curves;
    const isFaint = (...ids) => this.pointedAt !== null && !ids.includes(this.pointedAt);
    const ofRun = (row) => ({ curves: curvesOf(row), label: `#${row.number} ${labelOf(row, [...swept.keys()])}`, isFaint: isFaint(row.number) });
    return [
      unsound.filter(curvesOf).map((row) => ({ ...ofRun(row), label: `${ofRun(row).label} (${row.status})`, colour: GREY, dash: 2, isThin: true })),
      alone.filter(isHalted).filter(curvesOf).map((row) => ({
        ...ofRun(row), ...styleOf(row), isThin: true, isPale: this.pointedAt !== row.number,
        label: `${ofRun(row).label} (${row.status})`,
        legend: key ? `${labelOf(row, [key])} (${row.status} runs)` : `${row.status} runs`,
      })),
      groups.shown.filter((group) => group.mean).map((group) => ({
        ...styleOf(group),
        curves: mapValues(group.mean.curves, pointsOf),
        label: [labelOf(group, apart), campaign.mixed.length > 0 && group.fingerprint?.slice(0, 8), `(n=${group.rows.length})`].filter(Boolean).join(' '),
        isFaint: isFaint(group.id, ...group.rows.map((row) => row.number)),
      })),
      alone.filter((row) => !isHalted(row) && curvesOf(row)).map((row) => ({ ...ofRun(row), ...styleOf(row), isThin: over.length > 0 })),
    ].flat();
  },

  draw(data, { query }) {
    const { campaign, view, view: { swept, over, apart, chosen, columns, runs, groups, unsound } } = data;
    const { colourable, key, styleOf, legend } = styling(view, [...groups.shown, ...data.alone], query.colour);
    const lines = this.lines(data, { styleOf, key });
    const { measure, chooser } = chooseMeasure(lines, campaign.has_simulated_time);
    const pointing = (idOf) => (thing) => mapValues({ onmouseenter: idOf(thing), onmouseleave: null }, (id) => () => {
      this.pointedAt = id;
      redraw();
    });
    const withSwatch = ([first, ...rest]) => [{ ...first, cell: (thing) => [swatch(styleOf(thing).colour), first.cell(thing)] }, ...rest];
    const isCut = report && lines.length < groups.shown.length + data.alone.filter(attemptOf).length;
    const saveCsv = async () => save(`${campaign.name}.csv`, 'text/csv', await server.get('csv', { id: campaign.name }));
    return [
      overview(campaign),
      filters(view, query),
      campaign.search && searchSection(campaign.search, [...data.rows.values()], view, query),
      section('Curves',
        h('div.toolbar.controls', null,
          swept.size > 0 && labelled('Mean over', chips('over', [...[...swept.keys()].map((each) => [each, each]), ['#', 'nothing']], over[0] ?? '#')),
          colourable.length > 0 && labelled('Colour by', chips('colour', [...colourable.map((each) => [each, each]), ['#', over.length ? 'row' : 'run']], key ?? '#')),
          chooser,
          scaleChips(),
          unsound.total > 0 && labelled('Failed runs', chips('failed', [[null, 'hide'], ['1', 'show']]))),
        h('div.legend.series', null, legend),
        charts(lines, measure, 'The app\'s figures appear here, round by round.', (all) => (chosen.length ? all.filter((each) => chosen.includes(each)) : usualMetrics(all))),
        over.length > 0 && h('p.quiet', null, `A line is the mean of completed runs over ${over.join(' and ')}, in the rounds that they all have, and its band is one sample standard deviation.`,
          measure !== BY_ROUND && ` Each round stands at the runs' mean ${measure.name}.`,
          lines.some((line) => line.isThin) && ' A thin line is a single run that has not completed.'),
        data.alone.some(isHalted) && h('p.quiet', null, 'Paused and pruned runs are pale, and are in no mean.',
          runs.total > runs.shown.length && ' Only those on this page of the results are drawn.'),
        isCut && h('p.quiet', null, prose('The report has no room for some of these curves and means. `umbel dashboard` shows all.'))),
      groups.total > 0 && section('Means',
        table(withSwatch(meanColumns(groups.shown, apart, chosen.length ? chosen : usualMetrics(view.metrics))), groups.shown, pointing((group) => group.id), '.wide'),
        groups.pager(), poolingNotes(groups.shown)),
      section('Results',
        table(key || !over.length ? withSwatch(columns) : columns, runs.shown, pointing((row) => row.number), '.wide'),
        runs.pager(),
        h('footer', null,
          h('span.quiet', null, `Figures are the last of each run's last training. * is ${UMBEL_MEAN}.`),
          h('button.button', { type: 'button', onclick: () => saveCsv().catch(fail) }, 'Download CSV'))),
      unsound.total > 0 && section('Failed and stopped runs', unsoundTable(unsound.shown, swept), unsound.pager()),
    ];
  },
};
