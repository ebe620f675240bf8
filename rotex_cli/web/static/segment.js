// The Segment view: paint a few strokes of each class on an image, and see its segmentation.

import { ERASER, createBrushSurface, getClassColor } from "./brush.js";
import { formatTitle } from "./cards.js";
import { fetchMetadata, index, sendRequest } from "./client.js";
import { coalesceCalls, formatCount, formatNumber, formatPercent, h, renderTable, setChildren } from "./dom.js";
import { copyText, renderEmptyState, renderError, renderWarnings, showErrorToast } from "./messages.js";

const MAX_UNDO_STEPS = 100;
const tool = { value: 1, screenDiameter: 10 }; // kept from one image to the next

/** The class names, the strokes and the options of one image, which the tab keeps across reloads. */
function loadDrawing(storageKey) {
  return JSON.parse(sessionStorage.getItem(storageKey)) ?? { names: ["background", "object"], strokes: [], objectValue: null, pixelSize: "" };
}

const formatMeasurement = (value) => formatNumber(value < 1000 ? Number(value.toPrecision(4)) : Math.round(value));
const formatUnit = (unit) => (unit === "um" ? "µm" : unit);

function renderResults({ classes, objects, object_count: objectCount, warnings }, objectLabel) {
  const unit = formatUnit(classes[0]?.unit);
  const lengthFields = { diameter: "Diameter", major_axis: "Major axis", minor_axis: "Minor axis", perimeter: "Perimeter" };
  return [
    renderWarnings(warnings),
    renderTable("Classes", ["Class", "Fraction", `Area, ${unit}²`],
      classes.map(({ label, share, area }) => [label ?? "(no class)", formatPercent(share), formatMeasurement(area)])),
    objectLabel && h("h2", {}, `${formatCount(objectCount, "object")} of ${objectLabel}`),
    objects.length > 0 && renderTable("Objects",
      ["Object", `Area, ${unit}²`, ...Object.values(lengthFields).map((title) => `${title}, ${unit}`), "Center", "On the border"],
      objects.map((row) => [
        row.object, ...["area", ...Object.keys(lengthFields)].map((field) => formatMeasurement(row[field])),
        row.center.map(Math.round).join(", "), row.touches_border ? "yes" : "no",
      ])),
    objectCount > objects.length && h("p.note", {}, `The CSV has all ${formatNumber(objectCount)}.`),
  ];
}

function renderClassList(drawing, onChange) {
  const renderRadio = (value, label) => h("input", {
    type: "radio", name: "tool", checked: tool.value === value, "aria-label": label, onchange: () => (tool.value = value),
  });
  const renameClass = (position, input) => {
    const name = input.value.replaceAll(",", " ").trim(); // --names separates by commas
    if (name && !drawing.names.includes(name)) drawing.names[position] = name;
    input.value = drawing.names[position];
    onChange();
  };
  return [
    drawing.names.map((name, position) => h("div.row", {},
      h("label.row", {}, renderRadio(position + 1, `Paint class ${position + 1}`), h("span.swatch", { style: { background: getClassColor(position + 1) } })),
      h("input", { value: name, "aria-label": `Name of class ${position + 1}`, onchange: ({ target }) => renameClass(position, target) }))),
    h("label.checkbox", {}, renderRadio(ERASER), "Erase strokes"),
  ];
}

function renderSlider(title, attributes, onValue) {
  return h("label.field", {}, title, h("input", { type: "range", ...attributes, oninput: ({ target }) => onValue(target.valueAsNumber) }));
}

function saveBlob(blob, fileName) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: fileName }).click();
  setTimeout(URL.revokeObjectURL, 60_000, href);
}

export async function showSegment({ state, sidebar, heading, body, signal }) {
  if (!state.image.length) {
    return void setChildren(body, renderEmptyState("Segment an image",
      "Drop or paste one here, or click one in ", h("a", { href: "#browse" }, "the collection"), " and return to this view."));
  }
  const image = await fetchMetadata(state.image[0], signal);
  const storageKey = `drawing:${image.path}#${image.page}:${image.width}x${image.height}`;
  const drawing = loadDrawing(storageKey), undoStack = [];
  const [classList, objectSelect, exports, results] = [h("div.classes"), h("select"), h("div.exports"), h("div.results")];
  const surface = createBrushSurface(image, () => tool, commitStrokes);
  const isPainted = (value) => drawing.strokes.some((stroke) => stroke.value === value);
  const getObjectLabel = () => isPainted(drawing.objectValue) && drawing.names[drawing.objectValue - 1];
  const postStrokes = (format) => sendRequest(`images/${image.id}/segmentation`,
    { format, objects: getObjectLabel(), pixel_size: drawing.pixelSize }, { method: "POST", body: JSON.stringify(drawing), signal });

  function renderExports({ stem, command }) {
    const renderDownload = (text, format, suffix) => h("button", {
      onclick: () => postStrokes(format).then((response) => response.blob())
        .then((blob) => saveBlob(blob, `${stem}.${suffix}`), ({ message }) => showErrorToast(message)),
    }, text);
    return [
      renderDownload("Download scribbles", "scribbles", "scribbles.png"),
      renderDownload("Download mask", "mask", "mask.png"),
      getObjectLabel() ? renderDownload("Download objects", "csv", "objects.csv") : renderDownload("Download areas", "csv", "areas.csv"),
      h("button", { title: command, onclick: () => copyText(command, "command") }, "Copy command"),
    ];
  }

  const updateSegmentation = coalesceCalls(async () => {
    let result, message = h("p.note", {}, "Paint strokes of at least two classes.");
    const objectLabel = getObjectLabel();
    results.ariaBusy = true;
    try {
      if (new Set(drawing.strokes.map(({ value }) => value)).size > 1) result = await (await postStrokes()).json();
    } catch (error) {
      message = renderError(error);
    }
    await surface.setMask(result ? new Blob([Uint8Array.from(atob(result.overlay), (byte) => byte.charCodeAt(0))]) : null);
    setChildren(exports, result && renderExports(result));
    setChildren(results, result ? renderResults(result, objectLabel) : message).ariaBusy = false;
  });

  function applyChanges() {
    surface.setStrokes(drawing.strokes);
    setChildren(objectSelect, ["None", ...drawing.names].map((name, value) =>
      h("option", { value, selected: value === drawing.objectValue, disabled: value > 0 && !isPainted(value) }, name)));
    updateSegmentation();
    sessionStorage.setItem(storageKey, JSON.stringify(drawing));
  }

  function commitStrokes(strokes) {
    if (strokes.length === drawing.strokes.length) return; // the eraser hit nothing
    if (undoStack.push(drawing.strokes) > MAX_UNDO_STEPS) undoStack.shift();
    drawing.strokes = strokes;
    applyChanges();
  }

  function undoChange() {
    drawing.strokes = undoStack.pop() ?? drawing.strokes;
    applyChanges();
  }

  function selectTool(value) {
    tool.value = value;
    setChildren(classList, renderClassList(drawing, applyChanges));
  }

  function addClass() {
    if (drawing.names.length === index.class_colors.length) return showErrorToast(`The page offers at most ${drawing.names.length} classes`);
    selectTool(drawing.names.push(`class ${drawing.names.length + 1}`));
    applyChanges();
  }

  const setOption = (name, value) => {
    drawing[name] = value;
    applyChanges();
  };
  objectSelect.onchange = () => setOption("objectValue", Number(objectSelect.value));
  addEventListener("keydown", ({ key, ctrlKey, metaKey, target }) => {
    if (target.type === "text") return;
    if (key === "z" && (ctrlKey || metaKey)) undoChange();
    else if (drawing.names[key - 1] && !ctrlKey && !metaKey) selectTool(Number(key));
  }, { signal });

  setChildren(sidebar,
    h("p.note", {}, "Paint a few strokes of each class, then correct what is wrong. Keys 1 to 9 select a class."), classList,
    h("div.row", {}, h("button", { onclick: addClass }, "Add class"), h("button", { onclick: undoChange }, "Undo"),
      h("button", { onclick: () => commitStrokes([]) }, "Clear")),
    renderSlider("Brush", { min: 2, max: 60, value: tool.screenDiameter }, (value) => (tool.screenDiameter = value)),
    renderSlider("Zoom", { min: 0, max: 4, step: 0.25, value: 0 }, (value) => surface.element.style.setProperty("--zoom", 2 ** value)),
    renderSlider("Mask", { min: 0, max: 1, step: 0.05, value: 0.4 }, (value) => surface.element.style.setProperty("--opacity", value)),
    h("label.field", {}, "Objects", objectSelect),
    h("label.field", {}, "Pixel size", h("input", {
      value: drawing.pixelSize, placeholder: "such as 7.3nm", onchange: ({ target }) => setOption("pixelSize", target.value.trim()),
    })));
  setChildren(heading, h("h1", { title: image.path }, formatTitle(image)), exports);
  setChildren(body, h("div.viewport", {}, surface.element), results);
  selectTool(Math.min(tool.value || 1, drawing.names.length));
  applyChanges();
}
