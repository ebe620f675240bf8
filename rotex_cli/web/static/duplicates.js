// The Duplicates view: each group's keeper, and how each other member differs from it.

import { alignCorners, formatPose, transformPoint } from "./alignment.js";
import { getBoxCorners, renderCard, renderSearchButton } from "./cards.js";
import { index } from "./client.js";
import { renderCheckbox } from "./controls.js";
import { formatCount, formatPercent, h } from "./dom.js";
import { copyText, renderEmptyState } from "./messages.js";
import { loadReviewPage } from "./review.js";
import { makeViewerHash } from "./route.js";

function formatSize({ width, height, bytes }) {
  return `${width} × ${height}, ${bytes < 1e6 ? `${Math.ceil(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`}`;
}

/** Return a function that renders a member's directory from where the group's directories diverge. */
function makeDirectoryRenderer(members) {
  const splitDirectory = ({ image }) => image?.path.split(index.separator).slice(0, -1) ?? [];
  const directories = members.map(splitDirectory);
  const minDepth = Math.min(...directories.map(({ length }) => length));
  const countShared = (getPart, limit) => {
    let count = 0;
    while (count < limit && directories.every((parts) => getPart(parts, count) === getPart(directories[0], count))) count++;
    return count;
  };
  const prefixLength = countShared((parts, position) => parts[position], minDepth - 1); // at least one part remains
  const suffixLength = countShared((parts, position) => parts.at(-1 - position), minDepth - prefixLength);
  const joinParts = (parts) => parts.map((part) => part + index.separator).join("");
  return (member) => {
    const parts = splitDirectory(member).slice(prefixLength), split = parts.length - suffixLength;
    return h("span.directory", {}, split > 0 && h("mark", {}, joinParts(parts.slice(0, split))), joinParts(parts.slice(split)));
  };
}

/** Return the phrases that say how a member relates to its keeper. */
function describeRelation(row) {
  if (row.identical) return ["identical bytes"];
  return [
    formatPose(row),
    !row.same_color && "other colors",
    row.overlap < 0.995 && `${formatPercent(row.overlap)} inside the keeper`,
    row.difference && "differs in the outlined box",
  ].filter(Boolean);
}

function makeComparison(keeper, row, renderDirectory) {
  const alignment = alignCorners(getBoxCorners([0, 0, row.width, row.height]), row.corners);
  const difference = row.difference && getBoxCorners(row.difference);
  const keeperDifference = difference?.map((corner) => transformPoint(alignment.matrix, corner));
  return {
    left: {
      image: keeper.image, role: "Keep", lines: [renderDirectory(keeper).textContent],
      outlines: [keeperDifference ?? (!row.identical && row.corners)],
    },
    right: {
      image: row.image, role: row.redundant ? "Redundant" : "Not redundant", outlines: [difference],
      lines: [renderDirectory(row).textContent, ...describeRelation(row), `confidence ${formatPercent(row.confidence)}`],
    },
    alignment,
  };
}

export async function showDuplicates(context) {
  const { similar } = context.state;
  const { rows, keepers, group_count: groupCount, redundant_count: redundantCount, request, showContent } = await loadReviewPage(context, {
    title: "Duplicates", command: "dupes", options: { similar },
    description: "Keep the first file of each group. A redundant file can be removed without loss. Click an image to compare it with the keeper. This page deletes nothing.",
    controls: renderCheckbox("Include near-duplicates", "similar", "Overlapping views, and images that differ locally"),
  });
  const loaders = [], membersByGroup = Map.groupBy(rows, ({ group }) => group);
  const sections = keepers.map((keeper) => {
    const members = membersByGroup.get(keeper.group), renderDirectory = makeDirectoryRenderer([keeper, ...members]);
    const renderMember = (row, options, ...lines) => renderCard(row.image, {
      href: makeViewerHash(loaders.length), actions: renderSearchButton(row.image),
      lines: [renderDirectory(row), formatSize(row), ...lines], ...options,
    });
    const cards = [renderMember(keeper, { badge: "Keep", badgeClass: "keep" })];
    for (const row of members) {
      const badge = row.redundant ? { badge: "Redundant" } : { badge: "Not redundant", badgeClass: "alert" };
      cards.push(renderMember(row, { ...badge, outlines: [row.difference && getBoxCorners(row.difference)] }, ...describeRelation(row)));
      loaders.push(async () => makeComparison(keeper, row, renderDirectory));
    }
    return h("section.group", { "aria-label": `Group ${keeper.group}` }, h("div.grid", {}, cards));
  });
  const copyRedundantPaths = () => copyText(request.fetchPaths({ redundant: true }), "redundant paths");
  showContent(
    `${formatCount(groupCount, "group")}, ${formatCount(redundantCount, "redundant file")}`,
    groupCount ? h("div.groups", {}, sections) : renderEmptyState("No copies", "No image here is a copy of another."),
    h("button.primary", { onclick: copyRedundantPaths, disabled: !redundantCount }, "Copy redundant paths"),
  );
  return loaders;
}
