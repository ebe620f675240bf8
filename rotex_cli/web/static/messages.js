// Toasts, errors, warnings and progress.

import { formatCount, formatNumber, h, setChildren } from "./dom.js";

const toast = document.getElementById("toast");
let toastTimer;

export function showToast(message, seconds = 2.5) {
  toast.textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.textContent = ""), 1000 * seconds);
}

export const showErrorToast = (message) => showToast(message, 10);

/** Copy a string, or a promise of one. Safari refuses a write that starts after the click. */
export async function copyText(text, description) {
  const blob = Promise.resolve(text).then((value) => new Blob([value], { type: "text/plain" }));
  try {
    await Promise.all([blob, navigator.clipboard.write([new ClipboardItem({ "text/plain": blob })])]);
    showToast(`Copied the ${description}`);
  } catch (error) {
    showErrorToast(`Could not copy the ${description}: ${error.message}`);
  }
}

/** Render an error. Its `command` replaces the one that ends its message, and can be copied. */
export function renderError({ message, command }) {
  const text = command ? message.replace(/ `rotex index.*/, ":") : message;
  return h("div.message", { role: "alert" },
    h("p", {}, text.split("`").map((part, position) => (position % 2 ? h("code", {}, part) : part))),
    command && h("div.command", {}, h("code", {}, command), h("button", { onclick: () => copyText(command, "command") }, "Copy")));
}

export const renderEmptyState = (title, ...content) => h("div.message", {}, h("h2", {}, title), h("p.note", {}, content));

export function renderWarnings(warnings = []) {
  return warnings.length > 0 && h("details.warnings", { open: warnings.length <= 3 },
    h("summary", {}, formatCount(warnings.length, "warning")),
    h("ul", {}, warnings.map((warning) => h("li", {}, warning))));
}

/** Return a page of a job's rows, and show the job's progress in `container` until then. */
export async function fetchWithProgress(container, request, parameters, signal) {
  const [bar, caption] = [h("progress", { "aria-label": "Progress" }), h("p.note")];
  const controller = new AbortController();
  const stopJob = () => {
    controller.abort(new Error("The job was stopped. Reload the page to start it again."));
    request.cancelJob();
  };
  const panel = h("div.message", {}, h("h2", {}, "Working…"), bar, caption, h("button", { onclick: stopJob }, "Stop"));
  const showProgress = ({ activity, done, total }) => {
    if (!panel.isConnected) setChildren(container, panel);
    if (done && total) bar.value = done / total;
    else bar.removeAttribute("value");
    caption.textContent = total ? `${activity}: ${formatNumber(done)} of ${formatNumber(total)}` : activity;
  };
  return request.fetchPage(parameters, AbortSignal.any([signal, controller.signal]), showProgress);
}
