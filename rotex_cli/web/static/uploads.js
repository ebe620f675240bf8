// Files that the user drops, pastes or chooses.

import { makeSearchHash } from "./cards.js";
import { uploadFile } from "./client.js";
import { showErrorToast } from "./messages.js";
import { getState, makeHash, navigateTo } from "./route.js";

const fileInput = document.getElementById("file");

/** Upload each readable file, and search by them all; `append` keeps the current examples. */
async function openFiles(files, { append = false } = {}) {
  const ids = [], errors = [];
  for (const file of files) {
    await uploadFile(file).then(({ id }) => ids.push(id), ({ message }) => errors.push(message));
  }
  if (errors.length) showErrorToast(errors.join("\n"));
  if (!ids.length) return;
  const { view, image: currentIds } = getState();
  if (view === "segment") navigateTo(makeHash({ view, image: ids[0] }));
  else navigateTo(makeSearchHash([...new Set([...(append ? currentIds : []), ...ids])]));
}

export function chooseFiles(options) {
  fileInput.value = "";
  fileInput.onchange = () => openFiles([...fileInput.files], options);
  fileInput.click();
}

export function addUploadListeners() {
  addEventListener("paste", ({ clipboardData }) => openFiles([...clipboardData.files]));
  addEventListener("dragover", (event) => {
    event.preventDefault();
    document.body.classList.toggle("dropping", event.dataTransfer.types.includes("Files"));
  });
  addEventListener("dragleave", ({ relatedTarget }) => relatedTarget || document.body.classList.remove("dropping"));
  addEventListener("drop", (event) => {
    event.preventDefault();
    document.body.classList.remove("dropping");
    openFiles([...event.dataTransfer.files], { append: event.shiftKey });
  });
  document.getElementById("choose").addEventListener("click", () => chooseFiles());
}
