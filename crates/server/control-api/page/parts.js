// Pieces that several pages have.

const TONES = {
  ready: 'good', completed: 'good',
  busy: 'active', running: 'active', starting: 'active',
  stalled: 'warn', lingering: 'warn', waiting: 'warn', short: 'warn', suspended: 'warn', paused: 'warn',
  offline: 'bad', failed: 'bad',
};

/** In a search. Neither status calls for attention, as a paused campaign does, so they are pale shades of their neighbours. */
const PALE_TONES = { pruned: 'good', paused: 'active' };

const badge = (state) => h('span.badge', { 'data-tone': TONES[state] }, state);
const runBadge = (status) => (status in PALE_TONES ? h('span.badge', null, status) : badge(status));
const labelled = (label, control) => h('div.legend', null, h('span.quiet', null, label), control);
const heading = (title, ...rest) => h('div.heading', null, h('h1', null, title), rest);
const section = (title, ...content) => h('section', { 'aria-label': title }, h('h2', null, title), content);
const empty = (title, advice) => h('div.card.empty', null, h('b', null, title), h('p', null, prose(advice)));
const ago = (time) => h('time', { title: clock(time) }, `${age(time)} ago`);
const runLink = (id) => (report ? h('span.id', null, id) : h('a.id', { href: `#/runs/${id}`, title: id }, shortId(id)));
const adviceList = (lines) => lines.length > 0 && h('ul.advice', null, lines.map((line) => h('li', null, prose(line))));
const facts = (pairs) => h('dl.facts', null, pairs.filter(([, value]) => value).map(([name, value]) => h('div', null, h('dt', null, name), h('dd', null, value))));

/** A column has a `name`, a `cell` for each row, and may have a `kind` and a `header` of its own. */
function table(columns, rows, attributesOf = () => null, kind = '') {
  return h(`div.card.scroll${kind}`, { tabindex: 0 }, h('table', null,
    h('thead', null, h('tr', null, columns.map((column) => h('th', { class: column.kind, scope: 'col', 'aria-sort': column.order }, column.header ?? column.name)))),
    h('tbody', null, rows.map((row) => h('tr', attributesOf(row), columns.map((column) => h('td', { class: column.kind }, column.cell(row))))))));
}

/** Each link is a label and the settings that it changes. */
const pager = (...links) => h('nav.pager', null, links.filter(Boolean).map(([label, changes]) => h('a.button', { href: linkWith(changes) }, label)));

function numberedPager(skip, size, total, setting = 'skip') {
  return total > size && h('footer', null,
    h('span.quiet', null, `${count(skip + 1)}–${count(Math.min(skip + size, total))} of ${count(total)}`),
    pager(skip > 0 && ['Previous', { [setting]: Math.max(0, skip - size) || null }], skip + size < total && ['Next', { [setting]: skip + size }]));
}

/** Links that set one setting. Each choice is a value, a label and perhaps a count. */
function chips(setting, choices, chosen = route().query[setting] ?? null) {
  return h('nav.chips', null, choices.map(([value, label, number]) => h('a',
    { href: linkWith({ [setting]: value, ...(['state', 'over', 'listed'].includes(setting) && { skip: null, before: null, group: null }) }), 'aria-current': value === chosen ? 'true' : null },
    label, number !== undefined && h('b', null, count(number)))));
}

/** The values that a setting of `toggles` lists. */
function listed(setting) {
  try {
    return [JSON.parse(route().query[setting] ?? '[]')].flat();
  } catch {
    return [];
  }
}

/** Links that each add a value to a setting's list, or take it off. An empty list means all. */
function toggles(setting, values) {
  const chosen = listed(setting);
  const link = (list, label, isOn) => h('a', { href: linkWith({ [setting]: list.length ? JSON.stringify(list) : null, skip: null, group: null }), 'aria-current': isOn ? 'true' : null }, label);
  return h('nav.chips', null, link([], 'all', !chosen.length), values.map((value) => (chosen.includes(value)
    ? link(chosen.filter((other) => other !== value), value ?? 'none', true)
    : link([...chosen, value], value ?? 'none', false))));
}

function progress(campaign) {
  const shares = ['completed', 'pruned', 'failed', 'stopped', 'running', 'paused'].filter((status) => campaign[status]);
  return h('div.progress', { role: 'img', 'aria-label': `${campaign.completed} of ${campaign.total} runs completed${campaign.pruned ? `, ${campaign.pruned} pruned` : ''}` },
    shares.map((status) => h(status in PALE_TONES ? 'i.pale' : 'i', {
      'data-tone': PALE_TONES[status] ?? TONES[status], title: `${campaign[status]} ${status}`, style: { width: percent(campaign[status] / campaign.total) },
    })));
}

function eventTable(events) {
  return table([
    { name: 'When', cell: (event) => ago(event.at) },
    { name: 'What', cell: (event) => badge(event.kind) },
    { name: 'Why', kind: 'text', cell: (event) => [event.cause, event.account && ` (${event.account})`] },
  ], [...events].reverse());
}
