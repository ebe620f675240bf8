// The Suspects view: images that resemble another class more than their own.

import { alignOrientations } from "./alignment.js";
import { renderCard, renderSearchButton } from "./cards.js";
import { CommandRequest } from "./client.js";
import { renderMethodSelect } from "./controls.js";
import { formatCount, formatPercent, h } from "./dom.js";
import { renderEmptyState } from "./messages.js";
import { loadReviewPage } from "./review.js";
import { makeViewerHash } from "./route.js";

export async function showAudit(context) {
  const { state: { method }, signal } = context;
  const { rows, total, showContent } = await loadReviewPage(context, {
    title: "Suspect labels", command: "classify", options: { audit: true, method }, controls: renderMethodSelect(),
    description: "Images that resemble another class more than their own. Click one to compare it with the nearest image of that class.",
  });
  const cards = rows.map((row, position) => renderCard(row.image, {
    href: makeViewerHash(position), actions: renderSearchButton(row.image),
    lines: [`filed as ${row.filed_as}`, h("span.error", {}, `looks like ${row.label}`), `confidence ${formatPercent(row.confidence)}`],
  }));
  showContent(formatCount(total, "image"), total
    ? h("div.grid", {}, cards)
    : renderEmptyState("No suspects", "Every audited image resembles its own class most."));
  return rows.map((row) => async () => {
    const request = new CommandRequest("query", { image: row.image.id, label: row.label, method, n: 1, exclude_self: true });
    const [match] = (await request.fetchPage({}, signal)).rows;
    return {
      left: { image: row.image, role: `Filed as ${row.filed_as}` },
      right: { image: match?.image, role: `Nearest in ${row.label}` },
      alignment: await alignOrientations(row.image, match?.image, { method }, signal),
    };
  });
}
