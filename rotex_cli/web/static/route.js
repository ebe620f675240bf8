// The page's state is its URL fragment, #view?name=value, so that Back and bookmarks work.

/** Convert an object to URL parameters. An array repeats its name; null, false and "" are omitted. */
export function encodeParameters(values) {
  const pairs = Object.entries(values).flatMap(([name, value]) => [value].flat().map((item) => [name, item]));
  return new URLSearchParams(pairs.filter(([, value]) => value || value === 0));
}

export function getState() {
  const [, view, query] = location.hash.match(/^#?([^?]*)\??(.*)/);
  const parameters = new URLSearchParams(query);
  const arrays = Object.fromEntries(["label", "under", "image"].map((name) => [name, parameters.getAll(name)]));
  return { ...Object.fromEntries(parameters), ...arrays, view: view || "browse" };
}

export const getFilters = ({ label, under } = getState()) => ({ label, under });

export function makeHash({ view, ...values }) {
  const parameters = encodeParameters(values);
  parameters.sort();
  return `#${view}?${parameters}`.replace(/\?$/, "");
}

/** Return the hash of the current view with `changes`, on its first page and with the viewer closed. */
export const updateHash = (changes) => makeHash({ ...getState(), open: null, start: null, ...changes });

/** Return the hash that shows comparison `index` of the current page in the viewer; null closes it. */
export const makeViewerHash = (index) => makeHash({ ...getState(), open: index });

export function navigateTo(hash) {
  location.hash = hash;
}

/** Merge `values` into the current history entry's state, and optionally replace its hash. */
export function updateHistoryEntry(values, hash) {
  history.replaceState({ ...history.state, ...values }, "", hash);
}
