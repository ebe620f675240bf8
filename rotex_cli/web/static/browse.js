// The Browse view: the collection by label, by directory or by group.

import { makeSearchHash, renderCard } from "./cards.js";
import { CommandRequest, index, makeImageUrl } from "./client.js";
import { renderExportButtons, renderFilterChips, renderMethodSelect, renderSelect, renderTabs } from "./controls.js";
import { formatCount, formatNumber, h, setChildren } from "./dom.js";
import { PAGE_SIZE, mountVirtualGrid } from "./grid.js";
import { fetchWithProgress, renderEmptyState } from "./messages.js";
import { getFilters, updateHash } from "./route.js";

const MAX_LIST_ENTRIES = 300, MIN_SEARCHABLE_ENTRIES = 13;
const GROUP_COUNTS = [2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 50, 100];
const TABS = { labels: "Labels", folders: "Directories", groups: "Groups" };
const searchTexts = {}; // by tab; a list is rendered again after each selection

const formatGroupName = (group) => (group ? `Group ${group}` : "Without texture");
const hasFilters = ({ label, under }) => label.length + under.length > 0;

function renderListEntry({ text, count, href, isSelected, image, depth = 0 }) {
  return h("a", { href, id: `entry-${href}`, "aria-current": isSelected && "true", style: { "--depth": depth } },
    image && h("img", { loading: "lazy", src: makeImageUrl(image, 96), alt: "" }),
    h("span.name", {}, text), h("span.note", {}, formatNumber(count)));
}

/** Render a searchable list. A collapsed entry appears only in search results. */
function renderList(tab, entries) {
  const list = h("div.list");
  const searchInput = entries.length >= MIN_SEARCHABLE_ENTRIES && h("input", {
    type: "search", placeholder: "Find", "aria-label": "Find in the list", value: searchTexts[tab], oninput: updateList,
  });

  function updateList() {
    searchTexts[tab] = searchInput.value ?? "";
    const searchText = searchTexts[tab].toLowerCase();
    const matches = entries.filter(({ text, isCollapsed }) => (searchText ? text.toLowerCase().includes(searchText) : !isCollapsed));
    const visible = matches.filter(({ isSelected }, position) => position < MAX_LIST_ENTRIES || isSelected);
    const hiddenCount = matches.length - visible.length;
    setChildren(list, visible.map(renderListEntry), hiddenCount > 0 && h("p.note", {}, `${formatNumber(hiddenCount)} more; type to find them`));
  }

  updateList();
  return [searchInput, list].filter(Boolean);
}

function listLabels(state) {
  return [
    { text: "All images", count: index.image_count, href: updateHash({ label: null, under: null }), isSelected: !hasFilters(state) },
    ...index.labels.map(([label, count]) =>
      ({ text: label, count, href: updateHash({ label, under: null }), isSelected: state.label.includes(label) })),
  ];
}

/** List the directory tree, expanded at its root and along the path to the selected directory. */
function listDirectories(state) {
  const splitPath = (path = "") => path.split(index.separator).filter(Boolean);
  const rootDepth = splitPath(index.directories[0]?.[0]).length, selectedParts = splitPath(state.under[0]);
  return index.directories.map(([directory, count]) => {
    const parts = splitPath(directory), depth = parts.length - rootDepth;
    return {
      text: parts.at(-1) ?? directory, count, depth,
      href: updateHash({ under: depth ? directory : null, label: null }),
      isSelected: depth ? state.under.includes(directory) : !hasFilters(state),
      isCollapsed: depth > 1 && parts.slice(0, -1).some((part, position) => part !== selectedParts[position]),
    };
  });
}

/** Fill the sidebar with the groups, and return the request for the selected group. */
async function loadGroups({ state, sidebar, heading, body, signal }) {
  setChildren(heading, h("h1", {}, "Groups"), renderFilterChips());
  const { total } = await new CommandRequest("info", getFilters(state)).fetchPage({ count: 0 }, signal);
  const choices = [["", "Automatic"], ...GROUP_COUNTS.filter((count) => count < total).map((count) => [count, `${count}`])];
  sidebar.append(renderSelect("Groups", "k", choices, state.k ?? ""), renderMethodSelect());
  const request = new CommandRequest("group", { ...getFilters(state), k: state.k, method: state.method });
  const { group_sizes: sizes, first_rows: firstRows } = await fetchWithProgress(body, request, { count: 0 }, signal);
  const [selected] = sizes.find(([group]) => `${group}` === state.group) ?? sizes[0] ?? [];
  sidebar.append(...renderList("groups", sizes.map(([group, count], position) => ({
    text: formatGroupName(group), count, href: updateHash({ group }), isSelected: group === selected, image: firstRows[position]?.image,
  }))));
  request.options.group = selected;
  return request;
}

export async function showBrowse(context) {
  const { state, sidebar, heading, body, signal } = context;
  const tab = state.by ?? (index.labels.length ? "labels" : "folders");
  sidebar.append(renderTabs("Browse by", Object.entries(TABS).map(([by, text]) => [by, text, updateHash({ by, group: null })]), tab));
  if (tab !== "groups") {
    sidebar.append(...renderList(tab, tab === "labels" ? listLabels(state) : listDirectories(state)));
    setChildren(heading, renderFilterChips());
  }
  const request = tab === "groups" ? await loadGroups(context) : new CommandRequest("info", getFilters(state));
  const { rows, total, command } = await request.fetchPage({ count: PAGE_SIZE }, signal);
  const title = tab === "groups"
    ? [h("h1", {}, formatGroupName(request.options.group)), h("span.note", {}, `${formatCount(total, "image")}, the most typical first`)]
    : h("h1", {}, formatCount(total, "image"));
  setChildren(heading, title, renderFilterChips(), renderExportButtons(request, command));
  if (!total) return void setChildren(body, renderEmptyState("No images", "No indexed image passes these filters."));
  mountVirtualGrid(body, {
    total, signal, firstPage: rows,
    loadPage: async (start) => (await request.fetchPage({ start, count: PAGE_SIZE }, signal)).rows,
    renderItem: ({ image }) => renderCard(image, { href: image && makeSearchHash(image.id), lines: [image?.label], lazy: false }),
  });
}
