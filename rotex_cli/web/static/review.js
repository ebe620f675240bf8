// What the views that check the whole collection share: one job, shown a page at a time.

import { CommandRequest } from "./client.js";
import { renderExportButtons, renderFilterChips, renderFilterInputs, renderPagination } from "./controls.js";
import { h, setChildren } from "./dom.js";
import { fetchWithProgress, renderWarnings } from "./messages.js";
import { getFilters } from "./route.js";

const PAGE_SIZE = 60;

/** Run a job, and return its page of rows with `request` and `showContent(summary, content, ...buttons)`. */
export async function loadReviewPage({ state, sidebar, heading, body, signal }, { title, description, command, options, controls }) {
  setChildren(sidebar, h("p.note", {}, description), controls, renderFilterInputs());
  setChildren(heading, h("h1", {}, title), renderFilterChips());
  const request = new CommandRequest(command, { ...options, ...getFilters(state) });
  const page = await fetchWithProgress(body, request, { start: state.start, count: PAGE_SIZE }, signal);
  const showContent = (summary, content, ...buttons) => {
    setChildren(heading, h("h1", {}, title), h("span.note", {}, summary), renderFilterChips(), renderExportButtons(request, page.command, buttons));
    setChildren(body, renderWarnings(page.warnings), content, renderPagination(page, PAGE_SIZE));
  };
  return { ...page, request, showContent };
}
