// A campaign's runs: which keys are swept, which runs are shown, and which of them share a mean.

/** The config keys that differ between runs, each with its values. Seeds say least about a run, and come last. */
function sweptKeys(rows) {
  const keys = [...new Set(rows.flatMap((row) => Object.keys(row.config)))].sort((a, b) => isSeed(a) - isSeed(b) || naturally(a, b));
  const valuesOf = (key) => [...new Set(rows.map((row) => setting(row, key)))].sort(byValue);
  return new Map(keys.map((key) => [key, valuesOf(key)]).filter(([, values]) => values.length > 1));
}

const setting = (row, key) => (Object.hasOwn(row.config, key) ? row.config[key] : null);
const isMissing = (value) => value === null || value === undefined;

/** Numbers by size, even as text; then words; then what is missing. */
function byValue(a, b) {
  if (isMissing(a) || isMissing(b)) return isMissing(a) - isMissing(b);
  return Number(a) - Number(b) || naturally(String(a), String(b));
}

const isSeed = (key) => /seed/i.test(key);
const STATUSES = ['completed', 'running', 'paused', 'queued', 'pruned', 'failed', 'stopped'];
/** A paused run goes on in a new attempt, if at all. */
const hasAttemptEnded = (row) => !['queued', 'running'].includes(row.status);
const isHalted = (row) => ['paused', 'pruned'].includes(row.status);
const isUnsound = (row) => ['failed', 'stopped'].includes(row.status);
const labelOf = (row, keys) => keys.map((key) => `${key}=${setting(row, key)}`).join(' ');

/** The runs that have one of the chosen statuses, one of the chosen values of each key, and each `KEY=VALUE` of the search. */
function filtered(rows, swept, search = '') {
  const chosen = [...swept.keys()].map((key) => [key, listed(`only.${key}`)]).filter(([, values]) => values.length);
  const terms = search.split(/\s+/).filter(Boolean);
  const has = (row, term) => [...swept.keys()].some((key) => (term.includes('=') ? labelOf(row, [key]) === term : labelOf(row, [key]).includes(term)));
  const statuses = listed('status');
  return rows.filter((row) => (!statuses.length || statuses.includes(row.status))
    && chosen.every(([key, values]) => values.includes(setting(row, key))) && terms.every((term) => has(row, term)));
}

/** The keys to average over: the chosen one, or else the seeds. */
function averagedKeys(swept, chosen) {
  if (chosen === '#') return [];
  return swept.has(chosen) ? [chosen] : [...swept.keys()].filter(isSeed);
}

/** Lists of the rows for which `idOf` gives equal JSON. */
function groupBy(rows, idOf) {
  const groups = new Map();
  for (const row of rows) {
    const id = JSON.stringify(idOf(row));
    if (!groups.has(id)) groups.set(id, []);
    groups.get(id).push(row);
  }
  return [...groups.values()];
}

/** The completed runs that agree in these keys and in their fingerprint. */
function groupsOf(rows, keys) {
  const idOf = (row) => [row.fingerprint, keys.map((key) => setting(row, key))];
  const completed = rows.filter(({ status }) => status === 'completed').sort((a, b) => a.number - b.number);
  return groupBy(completed, idOf).map((own) => ({ id: JSON.stringify(idOf(own[0])), config: own[0].config, fingerprint: own[0].fingerprint, rows: own }));
}
