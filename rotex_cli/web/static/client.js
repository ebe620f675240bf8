// The HTTP client of the server.

import { encodeParameters } from "./route.js";

const token = new URLSearchParams(location.search).get("token");

/** The overview of the index, which `refreshIndex` updates. */
export const index = {};

export const makeUrl = (path, values) => `${path}?${encodeParameters({ ...values, token })}`;
export const makeImageUrl = ({ id, revision }, side, hatched) => makeUrl(`images/${id}`, { side, hatched, revision });
export const makeHeatMapUrl = ({ id, revision }, options) =>
  makeUrl(`images/${id}/heat`, { ...options, revision: `${index.version}-${revision}` });

/** Return the response. A failure throws an error, whose `command` may be a shell command that fixes it. */
export async function sendRequest(path, values, options) {
  const response = await fetch(makeUrl(path, values), options).catch((error) => {
    throw options?.signal?.aborted ? error : new Error("the server does not respond; start `rotex serve` again");
  });
  if (response.ok) return response;
  const { error, command } = await response.json();
  throw Object.assign(new Error(error), { command });
}

export const fetchJson = async (...args) => (await sendRequest(...args)).json();
export const fetchMetadata = (id, signal) => fetchJson(`images/${encodeURIComponent(id)}/metadata`, {}, { signal });

/** Update `index`, and return whether it changed. */
export async function refreshIndex() {
  const { version } = index;
  Object.assign(index, await fetchJson("overview", { version }));
  return index.version !== version;
}

export async function uploadFile(file) {
  if (file.size > index.max_upload_bytes) {
    throw new Error(`${file.name} exceeds the upload limit of ${index.max_upload_bytes / 2 ** 20} MiB`);
  }
  return fetchJson("uploads", { name: file.name }, { method: "POST", body: file });
}

/** A command with its options. */
export class CommandRequest {
  /** The server's job for this request. Later pages name it, so that all are from one result. */
  #jobId;

  constructor(command, options) {
    Object.assign(this, { command, options, path: `view/${command}` });
  }

  /** Return one page of rows. The server holds each request while a job runs, which paces the polling. */
  async fetchPage(parameters, signal, onProgress) {
    for (;;) {
      const response = await sendRequest(this.path, { ...this.options, ...parameters, job: this.#jobId }, { signal });
      const body = await response.json();
      this.#jobId = body.job;
      if (response.status !== 202) return body;
      onProgress?.(body);
    }
  }

  /** Return all paths. The server refuses if the files have changed since the page's job. */
  async fetchPaths(parameters) {
    return (await sendRequest(this.path, { ...this.options, ...parameters, job: this.#jobId, format: "paths" })).text();
  }

  cancelJob() {
    return sendRequest(this.path, this.options, { method: "DELETE" });
  }
}
