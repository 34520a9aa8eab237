// The first page: what needs attention, then what is going on.

const overviewPage = {
  title: () => 'Overview',
  load: () => server.get('overview'),

  draw({ attention, left_out: leftOut, nodes, active, campaigns, runs }) {
    const total = Object.values(nodes).reduce((sum, number) => sum + number, 0);
    const working = (nodes.ready ?? 0) + (nodes.busy ?? 0);
    const tile = (href, number, label, tone) => h('a.card.tile', { href, 'data-tone': number ? tone : null }, h('b', null, count(number)), label);
    const item = ({ page, id, state, summary, advice }) => h('li.card.notice', { 'data-tone': TONES[state] },
      badge(state), h('div', null, h('a', { href: `#/${page}/${id}` }, sentence(summary)), adviceList(advice)));
    const calm = total || runs.length
      ? h('p.card.notice', { 'data-tone': 'good' }, 'Nothing needs attention.')
      : empty('No node has connected yet', NODE_ADVICE);
    return [
      heading('Overview'),
      section('Needs attention', attention.length ? h('ul.notices', null, attention.map(item)) : calm,
        leftOut > 0 && h('p.quiet', null, `And ${count(leftOut)} more among the `, h('a', { href: '#/nodes' }, 'nodes'), ' and ', h('a', { href: '#/runs?state=running' }, 'runs'), '.')),
      h('div.tiles', null,
        tile('#/nodes', working, `of ${plural(total, 'node')} ready or busy`),
        tile('#/nodes?state=stalled', nodes.stalled ?? 0, 'stalled', 'warn'),
        tile('#/nodes?state=offline', nodes.offline ?? 0, 'offline', 'bad'),
        tile('#/runs?state=running', active.running, active.running === 1 ? 'run going' : 'runs going'),
        tile('#/runs?state=pending', active.pending, 'pending')),
      campaigns.length > 0 && section('Campaigns', campaignTable(campaigns)),
      section('Latest runs', runs.length ? runTable(runs) : empty('No runs yet', RUN_ADVICE)),
    ];
  },
};
