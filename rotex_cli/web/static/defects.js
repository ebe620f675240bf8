// Anomaly detection: the Outliers view of the collection, and the defects of one image.

import { getBoxCorners, renderCard, renderSearchButton } from "./cards.js";
import { CommandRequest, makeHeatMapUrl } from "./client.js";
import { renderExportButtons, renderFilterChips, renderSelect } from "./controls.js";
import { coalesceCalls, debounce, formatCount, formatNumber, h, renderTable, setChildren } from "./dom.js";
import { renderEmptyState, renderError, renderWarnings } from "./messages.js";
import { loadReviewPage } from "./review.js";
import { getFilters, getState, makeHash, makeViewerHash, navigateTo, updateHash } from "./route.js";

const DEFAULT_THRESHOLD = 1;
const MIN_LOG2_THRESHOLD = -1, MAX_LOG2_THRESHOLD = 3, LOG2_STEP = 0.025;
const JOB_DELAY_MILLISECONDS = 400; // so that several key presses on the slider start one job
const AREAS = [["", "Automatic"], ["material", "Material only"], ["frame", "Whole frame"]];

const getOptions = (state = getState()) => ({ ...getFilters(state), threshold: state.threshold, area: state.area });
const getOutlines = ({ defects }) => defects.map(({ box }) => getBoxCorners(box));
const describeScore = ({ score, defects }) => `score ${score.toFixed(2)}, ${formatCount(defects.length, "defect")}`;
const describeReference = ({ reference }) => reference && `compared with ${reference}`;

/** Render the area menu and a logarithmic slider, which calls `onThreshold(threshold, isFinal)`. */
function renderControls(state, onThreshold) {
  const threshold = Number(state.threshold ?? DEFAULT_THRESHOLD);
  const output = h("output", {}, `${threshold}`);
  const handleSlider = ({ target, type }) => {
    output.value = target.ariaValueText = Number((2 ** target.valueAsNumber).toPrecision(3));
    onThreshold(output.value, type === "change");
  };
  return [
    h("div.field", {}, h("label", { for: "threshold" }, "Threshold"), h("span.row", {}, h("input", {
      id: "threshold", type: "range", min: MIN_LOG2_THRESHOLD, max: MAX_LOG2_THRESHOLD, step: LOG2_STEP,
      value: Math.log2(threshold), "aria-valuetext": threshold, oninput: handleSlider, onchange: handleSlider,
    }), output)),
    renderSelect("Area", "area", AREAS, state.area ?? ""),
  ];
}

function makeComparison(row) {
  const { image, outlier } = row;
  return {
    left: { image, role: outlier ? "Outlier" : "Image", lines: [describeScore(row), describeReference(row)], outlines: getOutlines(row) },
    right: { image, role: "Heat map", lines: ["red is above the threshold"], heatMapUrl: makeHeatMapUrl(image, getOptions()) },
  };
}

export async function showOutliers(context) {
  const { state, signal } = context;
  const applyThreshold = debounce((threshold) => signal.aborted || navigateTo(updateHash({ threshold })), JOB_DELAY_MILLISECONDS);
  const { rows, flagged_count: flaggedCount, total, showContent } = await loadReviewPage(context, {
    title: "Outliers", command: "outliers", options: getOptions(state),
    description: "Each image is scored against the others, the highest first. A score above the threshold marks a defect. Click an image for its heat map.",
    controls: renderControls(state, (threshold, isFinal) => isFinal && applyThreshold(threshold)),
  });
  const renderDefectsButton = ({ id }) =>
    h("a.button", { href: makeHash({ view: "search", mode: "outliers", image: id, ...getOptions(state) }) }, "Defects");
  showContent(`${formatNumber(flaggedCount)} of ${formatCount(total, "image")}`, h("div.grid", {}, rows.map((row, position) =>
    renderCard(row.image, {
      href: makeViewerHash(position), badge: row.outlier && "Outlier", badgeClass: "alert",
      lines: [row.image?.label, describeScore(row)], outlines: getOutlines(row),
      actions: row.image && [renderDefectsButton(row.image), renderSearchButton(row.image)],
    }))));
  return rows.map((row) => async () => makeComparison(row));
}

/** Render the defects' table. Pointing at a row highlights its box in `card`. */
function renderDefectTable({ defects }, card) {
  const table = renderTable("Defects", ["Defect", "Score", "X", "Y", "Width", "Height"],
    defects.map(({ score, box }, position) => [position + 1, score.toFixed(2), ...box]));
  card.querySelectorAll("polygon").forEach((polygon, position) => {
    const row = table.tBodies[0].rows[position];
    row.onpointerenter = row.onpointerleave = ({ type }) => polygon.classList.toggle("selection", type === "pointerenter");
  });
  return defects.length > 0 && table;
}

/** Show all defects of one image. They follow the slider while it moves. */
export async function showDefects(image, { state, heading, body, signal, replaceState }) {
  const results = h("div.defects", {}, h("progress.delayed"));
  let row;
  const updateDefects = coalesceCalls(async () => {
    const request = new CommandRequest("outliers", { image: image.id, ...getOptions() });
    try {
      const { rows, command, warnings } = await request.fetchPage({}, signal);
      if (!rows.length) return void setChildren(results, renderEmptyState("Nothing to score", "This image has no texture."));
      row = { ...rows[0], image };
      const card = renderCard(image, {
        href: makeViewerHash(0), side: 2048, lazy: false, outlines: getOutlines(row), heatMapUrl: makeHeatMapUrl(image, getOptions()),
        lines: [describeScore(row), describeReference(row)],
      });
      card.style.setProperty("--aspect", image.width / image.height);
      const title = row.defects.length ? formatCount(row.defects.length, "defect") : "No defects";
      setChildren(heading, h("h1", {}, title), renderFilterChips(), renderExportButtons(request, command));
      setChildren(results, renderWarnings(warnings), card, renderDefectTable(row, card));
    } catch (error) {
      if (!signal.aborted) setChildren(results, renderError(error));
    }
  });
  setChildren(body, h("div.toolbar", {}, renderControls(state, (threshold) => {
    replaceState({ threshold });
    updateDefects();
  })), results);
  await updateDefects();
  return row && [async () => makeComparison(row)];
}
