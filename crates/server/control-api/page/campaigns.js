// The list of campaigns.

function campaignTable(campaigns) {
  return table([
    { name: 'Campaign', cell: (campaign) => campaignLink(campaign.name) },
    { name: 'Status', cell: (campaign) => badge(campaign.status) },
    { name: 'Progress', cell: progress },
    { name: 'Completed', kind: 'number', cell: (campaign) => [`${count(campaign.completed)} of ${count(campaign.total)}`, campaign.pruned > 0 && h('span.quiet', null, `, ${count(campaign.pruned)} pruned`)] },
    { name: 'Began', cell: (campaign) => ago(campaign.created_at) },
    { name: 'Details', kind: 'text', cell: (campaign) => campaign.reason || timeLeft(campaign) },
  ], campaigns);
}

const timeLeft = ({ seconds_left: left }) => left > 0 && `about ${span(Math.ceil(left) * 1000)} left`;

const campaignsPage = {
  title: () => 'Campaigns',
  load: () => server.get('campaigns'),
  draw: ({ campaigns }) => [
    heading('Campaigns'),
    campaigns.length ? campaignTable(campaigns) : empty('No campaigns yet', 'Describe a sweep in a file, and start it with `umbel campaign run FILE`.'),
  ],
};
