// Images on the page: their outlines, region selection, and the cards that contain them.

import { index, makeImageUrl } from "./client.js";
import { clamp, createSvgElement, h } from "./dom.js";
import { getState, makeHash, navigateTo, updateHash } from "./route.js";

const MIN_DRAG_PIXELS = 8; // on the screen, along both axes; a shorter drag is a click

export const getBoxCorners = ([x, y, width, height]) => [[x, y], [x + width, y], [x + width, y + height], [x, y + height]];
export const formatTitle = (image) => image.name + (image.page ? ` #${image.page}` : "");

/** The size of a card's image: the width that the user chose, and the collection's typical aspect ratio. */
export const cellSize = {
  get width() { return Number(localStorage.cellWidth ?? 190); },
  get aspect() { return clamp(index.aspect, 0.75, 2); },
};

/**
 * Return the hash of a search by an image or by a region of it. A search from another view has no filters.
 * A region shows one material, which "find" looks for inside other images, so that mode is its default.
 */
export function makeSearchHash(image, region) {
  const { view, mode: currentMode } = getState();
  let mode = view === "search" ? currentMode : null;
  if (region && mode !== "locate") mode = index.stored_methods.includes("regions") ? "find" : null;
  return view === "search" ? updateHash({ image, region, mode }) : makeHash({ view: "search", image, region, mode });
}

export const renderSearchButton = (image) => image && h("a.button", { href: makeSearchHash(image.id) }, "Search");

/** Render an SVG layer in the image's full-size pixels. `outlines` are polygons as arrays of [x, y]. */
export function renderOverlay({ width, height }, outlines = []) {
  return createSvgElement("svg", { viewBox: `0 0 ${width} ${height}`, "aria-hidden": "true" },
    outlines.filter(Boolean).map((corners) => createSvgElement("polygon", { class: "outline", points: corners.join(" ") })));
}

/** Convert a pointer event to the nearest [x, y] inside the image under `overlay`. */
export function getImagePoint({ clientX, clientY }, image, overlay) {
  const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(overlay.getScreenCTM().inverse());
  return [clamp(x, 0, image.width), clamp(y, 0, image.height)];
}

/** Track the drag that begins with `startEvent`, and search by its box. */
export function selectRegion(startEvent, image, overlay) {
  const getPixel = (event) => getImagePoint(event, image, overlay).map(Math.round);
  const [x0, y0] = getPixel(startEvent);
  const polygon = createSvgElement("polygon", { class: "selection" }), controller = new AbortController();
  const addDragListener = (type, listener) => addEventListener(type, listener, { signal: controller.signal });
  let box;
  addDragListener("pointermove", (event) => {
    const [x1, y1] = getPixel(event);
    const distance = Math.min(Math.abs(event.clientX - startEvent.clientX), Math.abs(event.clientY - startEvent.clientY));
    if (!box && distance < MIN_DRAG_PIXELS) return;
    box = [Math.min(x0, x1), Math.min(y0, y1), Math.abs(x1 - x0), Math.abs(y1 - y0)];
    polygon.setAttribute("points", getBoxCorners(box).join(" "));
    overlay.append(polygon);
  });
  const endDrag = () => {
    polygon.remove();
    controller.abort();
  };
  addDragListener("pointercancel", endDrag);
  addDragListener("pointerup", () => {
    endDrag();
    if (!box) return;
    // The release also clicks the image's link, which must not be followed.
    addEventListener("click", (click) => click.preventDefault(), { capture: true, signal: AbortSignal.timeout(0) });
    if (box[2] && box[3]) navigateTo(makeSearchHash(image.id, box.join(",")));
  });
}

/** Render an <img>. If it cannot be loaded, its nearest `.frame` or `.stage` shows the reason. */
export function renderImage(image, side, { hatched, lazy } = {}) {
  const onerror = ({ target }) => target.closest(".frame, .stage")?.setAttribute("data-error", image.revision ? "cannot be read" : "file is missing");
  return h("img", { loading: lazy && "lazy", src: makeImageUrl(image, side, hatched), alt: "", draggable: "false", onerror });
}

/** Render an image on which a region can be dragged. `image` is null if an update has just removed it. */
export function renderFrame(image, { outlines, heatMapUrl, hatched, side = cellSize.width * devicePixelRatio > 240 ? 640 : 320, lazy = true } = {}) {
  if (!image) return h("div.frame", { "data-error": "no longer indexed" });
  const overlay = renderOverlay(image, outlines);
  return h("div.frame", { onpointerdown: (event) => event.button || selectRegion(event, image, overlay) },
    renderImage(image, side, { hatched, lazy }),
    heatMapUrl && h("img.heat-map", { src: heatMapUrl, alt: "", draggable: "false" }), overlay);
}

/** Render a linked image above its name and `lines` of details. Other options go to `renderFrame`. */
export function renderCard(image, { href, badge, badgeClass = "", lines = [], actions, ...frameOptions }) {
  const title = image ? formatTitle(image) : "no longer indexed";
  return h("figure.card", { title: image?.path },
    h("a.thumbnail", { href, draggable: "false", "aria-label": title },
      renderFrame(image, frameOptions), badge && h("span", { class: `badge ${badgeClass}` }, badge)),
    image && actions && h("div.actions", {}, actions),
    h("figcaption", {}, h("b", {}, title), lines.filter(Boolean).map((line) => h("span.note", {}, line))));
}

/** Move the focus among the cards of a grid. */
export function handleArrowKey(event) {
  const card = event.target.closest(".grid > .card");
  if (!card || event.altKey || event.metaKey) return;
  const cards = [...card.parentNode.children];
  const columnCount = cards.filter(({ offsetTop }) => offsetTop === cards[0].offsetTop).length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[event.key];
  if (!step) return;
  const nextCard = cards[cards.indexOf(card) + step];
  nextCard?.querySelector("a")?.focus({ preventScroll: true });
  nextCard?.scrollIntoView({ block: "nearest" });
  event.preventDefault();
}
