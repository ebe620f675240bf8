// The viewer: two images side by side. One camera, in the left image's pixels, moves both.
//
// A comparison is {left, right, alignment}. Each side is {image, role, lines, outlines, focus, heatMapUrl},
// where `focus` is the box to show at first.

import { transformPoint } from "./alignment.js";
import { formatTitle, getBoxCorners, renderImage, renderOverlay, renderSearchButton, selectRegion } from "./cards.js";
import { clamp, h, setChildren } from "./dom.js";
import { renderError } from "./messages.js";

const IMAGE_SIDE_PIXELS = 4096, PAN_STEP_PIXELS = 60;
const ZOOM_STEP = 1.4, MIN_ZOOM = 0.2, MAX_SCALE = 32;
const [dialog, notifications, panesElement, tools, position, previousButton, nextButton, closeButton] = [
  "viewer", "notifications", "panes", "tools", "position", "previous", "next", "close",
].map((id) => document.getElementById(id));
const settings = { isAligned: true, isSelecting: false }; // kept from one comparison to the next
let controller = new AbortController();

function createPane({ image, role, lines = [], outlines, focus, heatMapUrl }) {
  const overlay = renderOverlay(image, outlines);
  const layer = h("div.layer", { style: { width: `${image.width}px`, height: `${image.height}px` } },
    renderImage(image, IMAGE_SIDE_PIXELS), heatMapUrl && h("img", { src: heatMapUrl, alt: "", draggable: "false" }), overlay);
  const stage = h("div.stage", {}, layer);
  const element = h("figure.pane", {}, stage, h("figcaption", {},
    h("div", { title: image.path }, h("b", {}, `${role}: ${formatTitle(image)}`),
      h("span.note", {}, [...lines, `${image.width} × ${image.height}`].filter(Boolean).join(" · "))),
    renderSearchButton(image)));
  const [x, y, width, height] = focus ?? [0, 0, image.width, image.height];
  const computeFitScale = (boxWidth = width, boxHeight = height) =>
    (focus ? 0.8 : 0.98) * Math.min(stage.clientWidth / boxWidth, stage.clientHeight / boxHeight);
  return { image, focus, element, stage, layer, overlay, computeFitScale, center: [x + width / 2, y + height / 2] };
}

/** Pan by dragging, zoom by pinching or by the wheel, and select a region with Shift. */
function addPointerListeners({ stage, image, overlay }, panBy, zoomBy) {
  const pointers = new Map();
  const measurePinchDistance = () => {
    const [first, second] = pointers.values();
    return second ? Math.hypot(first.x - second.x, first.y - second.y) : 1;
  };
  stage.onpointerdown = (event) => {
    if (event.button) return;
    if (settings.isSelecting || event.shiftKey) return selectRegion(event, image, overlay);
    stage.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, event);
  };
  stage.onpointermove = (event) => {
    const [previous, previousDistance] = [pointers.get(event.pointerId), measurePinchDistance()];
    if (!previous) return;
    pointers.set(event.pointerId, event);
    panBy((event.x - previous.x) / pointers.size, (event.y - previous.y) / pointers.size);
    zoomBy(measurePinchDistance() / previousDistance);
  };
  stage.onlostpointercapture = (event) => pointers.delete(event.pointerId);
  stage.onwheel = (event) => {
    const { left, top, width, height } = stage.getBoundingClientRect();
    event.preventDefault();
    zoomBy(ZOOM_STEP ** clamp(-event.deltaY / 120, -1, 1), event.x - left - width / 2, event.y - top - height / 2);
  };
}

function mountComparison({ left, right, alignment }, signal) {
  const panes = [left, right].filter((side) => side?.image).map(createPane);
  const [leftPane, rightPane] = panes;
  const scaleOutput = h("output.note", { "aria-label": "Zoom" });
  const rotationInput = h("input", { type: "range", min: -180, max: 180, value: 0, oninput: updateLayout });
  let zoom = 1, [x, y] = leftPane.center;

  function computeRightToLeft() {
    const { matrix, angle = 0, scale } = (settings.isAligned && alignment) || {};
    const rotation = new DOMMatrix().translate(...leftPane.center).rotate(rotationInput.valueAsNumber - angle);
    if (matrix) return rotation.translate(-leftPane.center[0], -leftPane.center[1]).multiply(matrix);
    return rotation.scale(scale ?? rightPane.computeFitScale() / leftPane.computeFitScale())
      .translate(-rightPane.center[0], -rightPane.center[1]);
  }

  /** Return the screen pixels per left pixel at a zoom of 1, at which both focus boxes are visible. */
  function computeBaseScale() {
    if (!rightPane?.focus) return leftPane.computeFitScale();
    const corners = getBoxCorners(rightPane.focus).map((corner) => transformPoint(computeRightToLeft(), corner));
    const size = leftPane.center.map((center, axis) => 2 * Math.max(...corners.map((corner) => Math.abs(corner[axis] - center))));
    return Math.min(leftPane.computeFitScale(), rightPane.computeFitScale(...size));
  }

  function updateLayout() {
    const scale = zoom * computeBaseScale();
    for (const { stage, layer } of panes) {
      const camera = new DOMMatrix().translate(stage.clientWidth / 2, stage.clientHeight / 2).scale(scale).translate(-x, -y);
      const matrix = layer === leftPane.layer ? camera : camera.multiply(computeRightToLeft());
      layer.style.transform = matrix;
      layer.style.setProperty("--scale", Math.hypot(matrix.a, matrix.b) / Math.abs(matrix.m44));
      stage.classList.toggle("selecting", settings.isSelecting);
    }
    scaleOutput.value = `${Math.round(100 * scale)}%`;
  }

  function panBy(dx, dy) {
    const scale = zoom * computeBaseScale();
    [x, y] = [x - dx / scale, y - dy / scale];
    updateLayout();
  }

  /** Zoom about the screen point at (dx, dy) from the center of a pane. */
  function zoomBy(factor, dx = 0, dy = 0) {
    panBy(-dx, -dy);
    zoom = clamp(zoom * factor, MIN_ZOOM, Math.max(1, MAX_SCALE / computeBaseScale()));
    panBy(dx, dy);
  }

  function resetCamera() {
    [zoom, [x, y], rotationInput.value] = [1, leftPane.center, 0];
    updateLayout();
  }

  function renderSetting(name, text, tooltip) {
    const onchange = ({ target }) => {
      settings[name] = target.checked;
      updateLayout();
    };
    return h("label.checkbox", { title: tooltip }, h("input", { type: "checkbox", checked: settings[name], onchange }), text);
  }

  const alignmentCheckbox = alignment && renderSetting("isAligned", alignment.text, "T");
  const [zoomIn, zoomOut] = [() => zoomBy(ZOOM_STEP), () => zoomBy(1 / ZOOM_STEP)];
  const keyBindings = {
    "+": zoomIn, "=": zoomIn, "-": zoomOut, 0: resetCamera, t: () => alignmentCheckbox?.click(),
    w: () => panBy(0, PAN_STEP_PIXELS), a: () => panBy(PAN_STEP_PIXELS, 0),
    s: () => panBy(0, -PAN_STEP_PIXELS), d: () => panBy(-PAN_STEP_PIXELS, 0),
  };
  setChildren(tools, alignmentCheckbox, rightPane && h("label.checkbox", {}, "Rotate", rotationInput),
    renderSetting("isSelecting", "Draw a box", "Or drag with Shift"),
    h("span.row", {},
      h("button", { onclick: zoomOut, "aria-label": "Zoom out" }, "−"), scaleOutput,
      h("button", { onclick: zoomIn, "aria-label": "Zoom in" }, "+"),
      h("button", { onclick: resetCamera }, "Fit")));
  setChildren(panesElement, panes.map(({ element }) => element));
  for (const pane of panes) addPointerListeners(pane, panBy, zoomBy);
  addEventListener("keydown", (event) => event.ctrlKey || event.metaKey || keyBindings[event.key]?.(), { signal });
  addEventListener("resize", updateLayout, { signal });
  updateLayout();
}

/**
 * Show `loaders[index]()`, or close the viewer if there is none.
 * `onNavigate` receives the index of the next comparison to show, or null to close.
 */
export async function updateViewer(loaders, index, onNavigate) {
  controller.abort();
  const { signal } = (controller = new AbortController());
  // A modal dialog covers the rest of the document, and makes it inert.
  (loaders?.[index] ? dialog : document.body).append(notifications);
  if (!loaders?.[index]) return dialog.close();
  const moveBy = (step) => loaders[index + step] && onNavigate(index + step);
  // The buttons persist, and are never `disabled`, so that they keep the focus.
  for (const [button, step] of [[previousButton, -1], [nextButton, 1]]) {
    button.onclick = () => moveBy(step);
    button.ariaDisabled = !loaders[index + step];
  }
  closeButton.onclick = () => onNavigate(null);
  dialog.oncancel = () => onNavigate(null);
  position.textContent = `${index + 1} of ${loaders.length}`;
  setChildren(tools);
  setChildren(panesElement, h("progress.delayed"));
  if (!dialog.open) dialog.showModal();
  addEventListener("keydown", ({ key, target, altKey }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (step && !altKey && target.type !== "range") moveBy(step);
  }, { signal });
  try {
    const comparison = await loaders[index]();
    if (!signal.aborted) mountComparison(comparison, signal);
  } catch (error) {
    if (!signal.aborted) setChildren(panesElement, renderError(error));
  }
}
