// The drawing surface of the Segment view: an image, its mask, and the user's strokes.
//
// A stroke is {value, radius, points}: a class number from 1, and coordinates in full-size pixels.

import { getImagePoint, renderImage, renderOverlay } from "./cards.js";
import { index } from "./client.js";
import { createSvgElement, h, setChildren } from "./dom.js";

const IMAGE_SIDE_PIXELS = 4096;
export const ERASER = 0;

export const getClassColor = (value) => index.class_colors[value - 1];

function renderStroke({ value, radius, points }) {
  // The first point is repeated, so that a click draws a dot.
  return createSvgElement("polyline", { points: [points[0], ...points].join(" "), stroke: getClassColor(value), "stroke-width": 2 * radius });
}

/**
 * Create the surface. `getTool()` returns {value, screenDiameter}, and `onChange(strokes)` is called after each drag.
 * Return {element, setStrokes, setMask}.
 */
export function createBrushSurface(image, getTool, onChange) {
  const overlay = renderOverlay(image), maskCanvas = h("canvas.mask", { width: 1, height: 1 });
  const element = h("div.frame.surface", { style: { "--aspect": image.width / image.height } },
    renderImage(image, IMAGE_SIDE_PIXELS), maskCanvas, overlay);
  const getPoint = (event) => getImagePoint(event, image, overlay).map((value) => Math.round(10 * value) / 10);
  let strokes = [], activePointerId = null;

  function setStrokes(newStrokes) {
    strokes = newStrokes;
    setChildren(overlay, strokes.map(renderStroke));
  }

  /** Draw a PNG, given as a Blob; null clears the mask. */
  async function setMask(png) {
    const bitmap = png && await createImageBitmap(png);
    maskCanvas.getContext("bitmaprenderer").transferFromImageBitmap(bitmap);
    maskCanvas.hidden = !png;
  }

  function applyTool(event) {
    const point = getPoint(event);
    if (getTool().value === ERASER) {
      return setStrokes(strokes.filter((_, position) => !overlay.children[position].isPointInStroke(new DOMPoint(...point))));
    }
    strokes.at(-1).points.push(point);
    overlay.lastChild.replaceWith(renderStroke(strokes.at(-1)));
  }

  element.onpointerdown = (event) => {
    if (event.button || activePointerId !== null) return;
    element.setPointerCapture((activePointerId = event.pointerId));
    const { value, screenDiameter } = getTool();
    if (value === ERASER) return applyTool(event);
    const radius = Math.max(0.5, Number((screenDiameter / 2 / overlay.getScreenCTM().a).toFixed(1)));
    setStrokes([...strokes, { value, radius, points: [getPoint(event)] }]);
  };
  element.onpointermove = (event) => event.pointerId === activePointerId && applyTool(event);
  element.onlostpointercapture = () => {
    activePointerId = null;
    onChange(strokes);
  };
  return { element, setStrokes, setMask };
}
