// The list of nodes, and one node.

const NODE_ADVICE = 'Start one with `flower-supernode --superlink HOST:PORT`, or under `umbel node`. If it does not appear, run `umbel doctor` on its host.';
const labelsOf = (node) => Object.entries(node.labels).map(([key, value]) => `${key}=${value}`).join(' ');
const versionsOf = (node) => [node.umbel_version && `umbel ${node.umbel_version}`, node.python_version && `Python ${node.python_version}`].filter(Boolean).join(', ');
const membersOf = (node) => {
  const counts = Object.entries(node.virtual_nodes);
  const all = counts.reduce((sum, [, count]) => sum + count, 0);
  return all ? `${all} virtual nodes: ${counts.map(([state, count]) => `${count} ${state}`).join(', ')}` : null;
};

const nodesPage = {
  title: () => 'Nodes',
  load: ({ query }) => server.get('nodes', query),

  draw({ nodes, total, page, states }, { query }) {
    const all = Object.values(states).reduce((sum, number) => sum + number, 0);
    if (!all) return [heading('Nodes'), empty('No node has connected yet', NODE_ADVICE)];
    const length = stripLength(nodes.map(({ history }) => history));
    const search = ({ target }) => location.replace(linkWith({ search: target.value, skip: null }));
    const columns = [
      { name: 'Node', kind: 'name', cell: ({ node }) => [h('a', { href: `#/nodes/${node.id}`, title: node.id }, nodeName(node)), h('small', null, node.address, ' ', labelsOf(node))] },
      { name: 'State', cell: ({ node }) => [badge(node.state), h('small', null, `for ${age(node.since)}`)] },
      { name: `Last ${span(length)}`, cell: ({ history }) => strip(history, length) },
      { name: 'Release', cell: ({ node }) => [node.release ?? '–', versionsOf(node) ? h('small', null, versionsOf(node)) : null] },
      { name: 'Reason', kind: 'text', cell: ({ node }) => [node.reason, membersOf(node) && h('small', null, membersOf(node))] },
    ];
    return [
      heading('Nodes'),
      h('div.toolbar', null,
        chips('state', [[null, 'all', all], ...Object.entries(states).map(([state, number]) => [state, state, number])]),
        h('input', { type: 'search', value: query.search, placeholder: 'Name, address, label or release  ( / )', 'aria-label': 'Find nodes', oninput: search })),
      nodes.length ? table(columns, nodes) : empty('No node matches', 'Choose another state, or clear the search.'),
      numberedPager(Number(query.skip ?? 0), page, total),
    ];
  },
};

const nodePage = {
  title: ({ why }) => `Node ${nodeName(why.node)}`,
  load: ({ id }) => server.get('node', { id }),

  draw({ why: { node, summary, facts: told, advice, events }, history }) {
    const length = stripLength([history]);
    return [
      heading(`Node ${nodeName(node)}`, badge(node.state)),
      h('div.card.notice', { 'data-tone': TONES[node.state] }, h('div', null, h('b', null, sentence(summary)), told.map((fact) => h('p.quiet', null, sentence(fact))), adviceList(advice))),
      facts([
        ['Id', h('span.id', null, node.id)], ['Address', node.address], ['Release', node.release], ['Versions', versionsOf(node)], ['Labels', labelsOf(node)],
        ['Supervised', node.supervised ? 'yes' : 'no'], ['Works for', node.holding && runLink(node.holding.run)],
      ]),
      section(`Last ${span(length)}`, h('div.card.padded', null, strip(history, length))),
      section('Latest events', eventTable(events)),
    ];
  },
};
