// The entry point: renders the view that the URL fragment names, and polls the index for updates.

import { showAudit } from "./audit.js";
import { showBrowse } from "./browse.js";
import { cellSize, handleArrowKey } from "./cards.js";
import { index, refreshIndex } from "./client.js";
import { showOutliers } from "./defects.js";
import { debounce, formatCount, h, setChildren } from "./dom.js";
import { showDuplicates } from "./duplicates.js";
import { renderError, showToast } from "./messages.js";
import { getFilters, getState, makeHash, makeViewerHash, updateHash, updateHistoryEntry } from "./route.js";
import { showSearch } from "./search.js";
import { showSegment } from "./segment.js";
import { addUploadListeners } from "./uploads.js";
import { updateViewer } from "./viewer.js";

// `showView` fills the sidebar, the heading and the body. It may return a loader for each comparison in the viewer.
const VIEWS = new Map([
  ["browse", { title: "Browse", showView: showBrowse }],
  ["search", { title: "Search", showView: showSearch }],
  ["dupes", { title: "Duplicates", showView: showDuplicates }],
  ["outliers", { title: "Outliers", showView: showOutliers }],
  ["labels", { title: "Suspects", showView: showAudit }],
  ["segment", { title: "Segment", showView: showSegment }],
]);
const POLL_INTERVAL_MILLISECONDS = 2000;
const [main, nav, notice, sizeInput] = ["main", "nav", "#notice", "#size"].map((selector) => document.querySelector(selector));
const lastHashes = {}; // of the views that show one image
let controller = new AbortController(), renderedHash, comparisonLoaders, isRendered = false;

/** Stepping replaces the history entry, and closing pops it, so that the viewer leaves no entry behind. */
function navigateViewer(position) {
  if (position === null && history.state?.followsList) return history.back();
  updateHistoryEntry({}, makeViewerHash(position));
  syncViewer();
}

const syncViewer = () => updateViewer(comparisonLoaders, Number(getState().open ?? -1), navigateViewer);

function renderHeader(view) {
  const { image } = getState();
  if (image.length) lastHashes[view] = updateHash({});
  const makeViewHash = (name) => (name === "segment" && image.length
    ? makeHash({ view: name, image: image[0] })
    : lastHashes[name] ?? makeHash({ view: name, ...getFilters() }));
  setChildren(nav, [...VIEWS].map(([name, { title }]) =>
    h("a", { id: `view-${name}`, href: makeViewHash(name), "aria-current": name === view && "page" }, title)));
  const indexName = index.path.split(index.separator).at(-1);
  Object.assign(document.getElementById("index"), { textContent: `${indexName} · ${formatCount(index.image_count, "image")}`, title: index.path });
  document.title = `${VIEWS.get(view).title} · ${indexName} · rotex`;
}

/** Change the URL's state without rendering, for a view that updates itself. Its links must follow. */
function replaceState(changes) {
  renderedHash = updateHash(changes);
  updateHistoryEntry({}, renderedHash);
  renderHeader(getState().view);
}

async function renderView() {
  controller.abort();
  const { signal } = (controller = new AbortController());
  const state = getState(), view = VIEWS.has(state.view) ? state.view : "browse";
  const focusedId = document.activeElement.id, listScrollTop = main.querySelector(".list")?.scrollTop;
  const [sidebar, heading, body] = [h("aside"), h("div.heading"), h("div.body")];
  const restoreFocus = () => document.activeElement === document.body && document.getElementById(focusedId)?.focus({ preventScroll: true });
  [renderedHash, comparisonLoaders, isRendered, notice.hidden] = [makeViewerHash(null), null, false, true];
  syncViewer();
  renderHeader(view);
  main.className = view;
  sizeInput.value = cellSize.width;
  main.style.setProperty("--cell", `${cellSize.width}px`);
  main.style.setProperty("--aspect", cellSize.aspect);
  setChildren(main, sidebar, h("div.content", {}, heading, body));
  try {
    const pending = VIEWS.get(view).showView({ state, sidebar, heading, body, signal, replaceState });
    restoreFocus();
    const loaders = await pending;
    if (!signal.aborted) comparisonLoaders = loaders;
  } catch (error) {
    if (!signal.aborted) setChildren(body, renderError(error));
  }
  if (signal.aborted) return;
  restoreFocus();
  main.querySelector(".list")?.scrollTo(0, listScrollTop);
  main.querySelector(".list [aria-current]")?.scrollIntoView({ block: "nearest" });
  scrollTo(0, history.state?.scrollY ?? 0);
  isRendered = true;
  syncViewer();
}

function handleHashChange({ oldURL }) {
  if (!index.version) return;
  if (makeViewerHash(null) !== renderedHash) return renderView();
  if (getState().open && !/[?&]open=/.test(oldURL)) updateHistoryEntry({ followsList: true });
  syncViewer();
}

function showNotice(...content) {
  setChildren(notice, content).hidden = false;
}

/** Show an update at once, unless that would restart a long job or interrupt the user. */
async function pollIndex() {
  try {
    const isUpdated = !document.hidden && await refreshIndex();
    const { view, by, open } = getState();
    if (notice.querySelector(".error")) notice.hidden = true;
    if (isUpdated && (!renderedHash || (["browse", "search"].includes(view) && by !== "groups" && !open))) {
      if (renderedHash) showToast("The index was updated");
      renderView();
    } else if (isUpdated) showNotice("The index was updated.", h("button", { onclick: renderView }, "Refresh"));
  } catch (error) {
    showNotice(h("span.error", {}, error.message));
  }
  setTimeout(pollIndex, POLL_INTERVAL_MILLISECONDS);
}

const saveScrollPosition = debounce((hash) => isRendered && hash === location.hash && updateHistoryEntry({ scrollY }), 100);
history.scrollRestoration = "manual";
addEventListener("scroll", () => saveScrollPosition(location.hash));
addEventListener("hashchange", handleHashChange);
addEventListener("keydown", handleArrowKey);
addUploadListeners();
sizeInput.addEventListener("change", () => {
  localStorage.cellWidth = sizeInput.value;
  renderView();
});
refreshIndex().then(renderView, () => {}).then(pollIndex); // pollIndex reports a failure
