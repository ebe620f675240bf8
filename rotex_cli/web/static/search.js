// The Search view: by one image, by a region of it, or by several examples.

import { alignCorners, alignOrientations, formatPose } from "./alignment.js";
import { formatTitle, getBoxCorners, makeSearchHash, renderCard, renderFrame, renderSearchButton } from "./cards.js";
import { CommandRequest, fetchMetadata, index } from "./client.js";
import {
  getSelectedMethod, renderCheckbox, renderExportButtons, renderFilterChips, renderFilterInputs, renderMethodSelect, renderSelect, renderTabs,
} from "./controls.js";
import { showDefects } from "./defects.js";
import { formatCount, formatPercent, h, setChildren } from "./dom.js";
import { renderEmptyState, renderWarnings } from "./messages.js";
import { getFilters, makeViewerHash, navigateTo, updateHash } from "./route.js";
import { chooseFiles } from "./uploads.js";

const DEFAULT_MATCH_COUNT = 24, MATCH_COUNTS = [12, 24, 60, 200, 500];
const MODES = {
  query: {
    tab: "Similar", description: "Images that look like this as a whole, at any angle.",
    emptyText: "No indexed image passes the filters.",
    getLines: (row) => [row.label, `distance ${row.distance.toPrecision(3)}`],
    getAlignment: (row, { image, options, signal }) => alignOrientations(image, row.image, options, signal),
  },
  find: {
    tab: "Contains", description: "Images that contain this material, and where.",
    emptyText: "No indexed image passes the filters.",
    getLines: (row) => [row.label, `distance ${row.distance.toPrecision(3)}, covers ${formatPercent(row.share)}`],
    getOutline: (row) => row.box && getBoxCorners(row.box),
    getAlignment: () => ({ text: "Same pixel size", scale: 1 }),
  },
  locate: {
    tab: "Source", description: "Images of which this is a crop or a copy.",
    emptyText: "This is not a crop of any indexed image. Only matches that the pixels confirm are shown.",
    getLines: (row) => [formatPose(row), `confidence ${formatPercent(row.confidence)}`],
    getOutline: (row) => row.corners,
    getAlignment: (row, { image, box }) => alignCorners(row.corners, getBoxCorners(box ?? [0, 0, image.width, image.height])),
  },
  outliers: { tab: "Defects", description: "Where this image differs from the collection." },
};

let areOptionsOpen = innerWidth > 760; // in a narrow window they would push the matches off the screen

/** Return the region as [x, y, width, height] in pixels. A field may be a percentage, as in --region. */
function parseRegion(region, { width, height }) {
  const box = region?.split(",").map((field, position) =>
    (field.endsWith("%") ? Math.floor((parseFloat(field) * (position % 2 ? height : width)) / 100) : Number(field)));
  return box?.length === 4 && box.every(Number.isFinite) ? box : null;
}

function renderExamples(images) {
  return h("div.examples", {}, images.map((image) => h("div", { title: image.path }, renderFrame(image),
    h("a.button", {
      href: updateHash({ image: images.filter((other) => other !== image).map(({ id }) => id) }),
      "aria-label": `Remove the example ${formatTitle(image)}`,
    }, "×"))));
}

function renderQueryImage(image, box, acceptsRegion) {
  const frame = renderFrame(image, { outlines: [box && getBoxCorners(box)], side: 800, hatched: !box, lazy: false });
  frame.style.aspectRatio = Math.min(3, Math.max(1, image.width / image.height));
  const onchange = ({ target }) => {
    const region = target.value.replaceAll(" ", "");
    navigateTo(box ? updateHash({ region }) : makeSearchHash(image.id, region));
  };
  return [
    h("figure.query", { title: image.path }, frame, h("figcaption", {}, h("b", {}, formatTitle(image)),
      h("span.note", {}, [image.label, `${image.width} × ${image.height}`].filter(Boolean).join(" · ")))),
    acceptsRegion && h("label.field", {}, "Box", h("span.row", {},
      h("input", { id: "region", placeholder: "Drag one, or x,y,w,h", value: box?.join(","), autocomplete: "off", onchange }),
      box && h("a.button", { href: updateHash({ region: null }), "aria-label": "Clear the box" }, "×"))),
  ];
}

function renderOptions(command, matchCount) {
  const isQuery = command === "query";
  return h("details", { open: areOptionsOpen, ontoggle: ({ target }) => (areOptionsOpen = target.open) },
    h("summary", {}, "Options"),
    h("div", {}, isQuery && renderMethodSelect(), renderFilterInputs(),
      command !== "outliers" && renderSelect("Matches", "n", MATCH_COUNTS.map((count) => [count, `${count}`]), matchCount),
      isQuery && [
        getSelectedMethod()?.multi_scale !== false
          && renderCheckbox("Same magnification", "same_scale", "Compare at one magnification, so that feature size counts", { expand: null }),
        renderCheckbox("Expand the search", "expand", "Also find images that resemble the best matches", { same_scale: null }),
        h("button", { onclick: () => chooseFiles({ append: true }) }, "Add an example from a file"),
      ]));
}

function renderMatch(row, position, command, exampleIds) {
  const { getLines, getOutline } = MODES[command];
  const canBeExample = command === "query" && row.image && !exampleIds.includes(row.image.id);
  return renderCard(row.image, {
    href: makeViewerHash(position), badge: `${row.rank}`, lines: getLines(row), outlines: [getOutline?.(row)],
    actions: [renderSearchButton(row.image), canBeExample && h("a.button", {
      href: updateHash({ image: [...exampleIds, row.image.id], region: null }), title: "Add it to the examples",
    }, "+ Example")],
  });
}

export async function showSearch(context) {
  const { state, sidebar, heading, body, signal } = context;
  if (!state.image.length) {
    return void setChildren(body, renderEmptyState("Search by an image",
      "Drop or paste one anywhere on this page, or click one in ", h("a", { href: "#browse" }, "the collection"), "."));
  }
  const images = await Promise.all(state.image.map((id) => fetchMetadata(id, signal)));
  const [image] = images, isCombined = images.length > 1;
  const command = !isCombined && Object.hasOwn(MODES, state.mode) ? state.mode : "query";
  const mode = MODES[command], matchCount = state.n ?? DEFAULT_MATCH_COUNT;
  const acceptsRegion = !isCombined && command !== "outliers";
  const region = acceptsRegion ? state.region : null, box = parseRegion(region, image);
  const tabs = Object.entries(MODES).map(([name, { tab }]) => [name, tab, updateHash({ mode: name })]);
  const lacksContains = command === "query" && box && !index.stored_methods.includes("regions");

  setChildren(sidebar, isCombined ? renderExamples(images) : [renderQueryImage(image, box, acceptsRegion), renderTabs("Search for", tabs, command)],
    h("p.note", {}, isCombined ? "Images that look like all of these examples." : mode.description,
      lacksContains && " Contains suits a box better; open it to add its method to the index."),
    renderOptions(command, matchCount));
  setChildren(heading, h("h1", {}, command === "outliers" ? "Defects" : "Matches"), renderFilterChips());
  if (command === "outliers") return showDefects(image, context);
  setChildren(body, h("progress.delayed", { "aria-label": "Searching" }));

  const options = { region, ...(command === "query" && { method: state.method, same_scale: state.same_scale }) };
  const request = new CommandRequest(command, {
    image: state.image, n: matchCount, exclude_self: command !== "locate", ...options, ...getFilters(state),
    ...(command === "query" && { expand: state.expand, combine: isCombined }),
  });
  const page = await request.fetchPage({}, signal);
  setChildren(heading, h("h1", {}, formatCount(page.total, "match", "matches")), renderFilterChips(), renderExportButtons(request, page.command));
  setChildren(body, renderWarnings(page.warnings), page.total
    ? h("div.grid", {}, page.rows.map((row, position) => renderMatch(row, position, command, state.image)))
    : renderEmptyState("No matches", page.textureless ? "The query has no texture to search by." : mode.emptyText));

  return page.rows.map((row) => async () => ({
    left: { image, role: isCombined ? "First example" : "Query", outlines: [box && getBoxCorners(box)], focus: box },
    right: { image: row.image, role: `Match ${row.rank}`, lines: mode.getLines(row), outlines: [mode.getOutline?.(row)], focus: row.box },
    alignment: await mode.getAlignment(row, { image, box, options, signal }),
  }));
}
