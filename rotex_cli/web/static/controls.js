// The controls that views share. Each one changes the URL fragment.

import { index, makeUrl } from "./client.js";
import { formatNumber, h, setChildren } from "./dom.js";
import { copyText } from "./messages.js";
import { getState, navigateTo, updateHash } from "./route.js";

const MAX_SUGGESTIONS = 200;

export function renderExportButtons(request, command, ...extraButtons) {
  const csvUrl = makeUrl(request.path, { ...request.options, format: "csv" });
  return h("div.exports", {}, extraButtons,
    h("button", { onclick: () => copyText(request.fetchPaths(), "paths") }, "Copy paths"),
    h("a.button", { href: csvUrl, download: `rotex-${request.command}.csv` }, "Download CSV"),
    h("button", { title: command, onclick: () => copyText(command, "command") }, "Copy command"));
}

/** Render a menu for the state key `name`. `choices` are [value, text] pairs; `resets` are cleared with it. */
export function renderSelect(title, name, choices, selected, resets = {}) {
  const isSelected = ([value]) => `${value}` === `${selected}`;
  const allChoices = choices.some(isSelected) ? choices : [...choices, [selected, selected]]; // from a bookmark
  const onchange = ({ target }) => navigateTo(updateHash({ [name]: target.value, group: null, ...resets }));
  return h("label.field", {}, title, h("select", { id: name, onchange },
    allChoices.map((choice) => h("option", { value: choice[0], selected: isSelected(choice) }, choice[1]))));
}

/** Render a checkbox for the state key `name`. Changing it clears `resets`. */
export function renderCheckbox(text, name, tooltip, resets = {}) {
  const onchange = ({ target }) => navigateTo(updateHash({ [name]: target.checked && 1, ...resets }));
  return h("label.checkbox", { title: tooltip },
    h("input", { id: name, type: "checkbox", checked: Boolean(getState()[name]), onchange }), text);
}

/** `tabs` are [value, text, hash] triples. */
export function renderTabs(title, tabs, selected) {
  return h("div.tabs", { role: "group", "aria-label": title }, tabs.map(([value, text, href]) =>
    h("a", { id: `tab-${value}`, href, "aria-current": value === selected && "true" }, text)));
}

/** Return a directory's path from the collection's root directory, inclusive. */
function formatDirectory(directory) {
  const root = index.directories[0]?.[0] ?? "";
  return directory.startsWith(root) ? directory.slice(root.lastIndexOf(index.separator) + 1) || directory : directory;
}

const FILTERS = [
  { name: "label", title: "Label", overviewKey: "labels", formatValue: String },
  { name: "under", title: "Directory", overviewKey: "directories", formatValue: formatDirectory },
];

export function renderFilterChips() {
  const state = getState();
  return FILTERS.flatMap(({ name, title, formatValue }) => state[name].map((value) => h("a.chip", {
    href: updateHash({ [name]: state[name].filter((other) => other !== value), group: null }),
    "aria-label": `Remove the filter ${formatValue(value)}`,
  }, h("span", {}, `${title}: ${formatValue(value)}`), "×")));
}

/** A text box with suggestions. A <select> would add a filter at every keystroke of its type-ahead. */
function renderFilterInput({ name, title, overviewKey, formatValue }) {
  const selected = getState()[name];
  const choices = index[overviewKey].filter(([value]) => !selected.includes(value))
    .map(([value, count]) => ({ value, count, text: formatValue(value) }));
  const suggestions = h("datalist", { id: `${name}-suggestions` });
  const findMatches = () => choices.filter(({ text }) => text.toLowerCase().includes(input.value.toLowerCase()));
  const findExactMatch = () => choices.find(({ text }) => text === input.value);
  const addFilter = ({ value }) => navigateTo(updateHash({ [name]: [...selected, value] }));
  const updateSuggestions = () => setChildren(suggestions, findMatches().slice(0, MAX_SUGGESTIONS)
    .map(({ text, count }) => h("option", { value: text }, formatNumber(count))));

  function handleInput({ inputType }) {
    input.setCustomValidity("");
    const isSuggestion = !inputType || inputType === "insertReplacementText";
    if (isSuggestion && findExactMatch()) addFilter(findExactMatch());
    else updateSuggestions();
  }

  function handleKeyDown({ key }) {
    if (key !== "Enter" || !input.value) return;
    const matches = findExactMatch() ? [findExactMatch()] : findMatches();
    if (matches.length === 1) return addFilter(matches[0]);
    input.setCustomValidity(matches.length ? `${formatNumber(matches.length)} names match; choose one` : "No name matches");
    input.reportValidity();
  }

  const input = h("input", {
    id: name, list: suggestions.id, autocomplete: "off", placeholder: selected.length ? "Add another…" : "Any",
    onfocus: updateSuggestions, oninput: handleInput, onkeydown: handleKeyDown,
  });
  return h("label.field", {}, title, input, suggestions);
}

export const renderFilterInputs = () => FILTERS.filter(({ overviewKey }) => index[overviewKey].length > 1).map(renderFilterInput);

/** Return the overview's entry for the method that the state selects, if it is listed. */
export function getSelectedMethod() {
  return index.ranking_methods.find(({ name }) => name === (getState().method ?? index.default_method));
}

export function renderMethodSelect() {
  const choices = index.ranking_methods.map(({ name }) => [name, name]);
  return renderSelect("Method", "method", choices, getState().method ?? index.default_method, { same_scale: null });
}

export function renderPagination({ start, total }, pageSize) {
  const renderLink = (text, newStart) => h("a.button", { href: updateHash({ start: Math.max(0, newStart) || null }) }, text);
  return (total > pageSize || start > 0) && h("div.pagination", {},
    start > 0 && renderLink("← Previous", start - pageSize),
    h("span.note", {}, `${formatNumber(start + 1)} to ${formatNumber(Math.min(total, start + pageSize))} of ${formatNumber(total)}`),
    start + pageSize < total && renderLink("Next →", start + pageSize));
}
