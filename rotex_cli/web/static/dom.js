// DOM construction and text formatting. Strings only ever become text nodes, never markup.

function initializeElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") for (const entry of Object.entries(value)) element.style.setProperty(...entry);
    else if (value || value === 0 || value === "") element.setAttribute(name, value);
  }
  return setChildren(element, children);
}

/** Replace an element's children. Arrays are flattened, and falsy values are omitted. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

/** Create an HTML element from a selector such as "a.card.wide", in the hyperscript convention. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  return initializeElement(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, children);
}

export function createSvgElement(tag, attributes, ...children) {
  return initializeElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function renderTable(title, columns, rows) {
  const renderRow = (tag, cells) => h("tr", {}, cells.map((cell) => h(tag, {}, `${cell}`)));
  return h("table", { "aria-label": title }, h("thead", {}, renderRow("th", columns)), h("tbody", {}, rows.map((cells) => renderRow("td", cells))));
}

export const formatNumber = (value) => value.toLocaleString("en", { maximumFractionDigits: 9 });
export const formatCount = (count, noun, plural = `${noun}s`) => `${formatNumber(count)} ${count === 1 ? noun : plural}`;
export const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;
export const clamp = (value, minimum, maximum) => Math.max(minimum, Math.min(maximum, value));

/** Return a function that calls `callback` once it has not been called for `milliseconds`. */
export function debounce(callback, milliseconds) {
  let timer;
  return (...args) => {
    clearTimeout(timer);
    timer = setTimeout(callback, milliseconds, ...args);
  };
}

/** Return a function that runs the async `callback`. Calls during a run cause one more run after it. */
export function coalesceCalls(callback) {
  let isRunning = false, isPending = false;
  return async () => {
    isPending = true;
    if (isRunning) return;
    isRunning = true;
    try {
      while (isPending) {
        isPending = false;
        await callback();
      }
    } finally {
      isRunning = false;
    }
  };
}
