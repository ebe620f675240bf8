// A virtualized grid: only the rows near the viewport exist in the DOM.

import { cellSize } from "./cards.js";
import { clamp, debounce, h } from "./dom.js";
import { showErrorToast } from "./messages.js";

export const PAGE_SIZE = 120; // items per request
const MAX_CACHED_PAGES = 40;
const GAP_PIXELS = 12, CAPTION_PIXELS = 42, OVERSCAN_ROWS = 2;
const MAX_HEIGHT_PIXELS = 8e6; // browsers limit an element's height, so a taller grid scales its scrolling
const FETCH_DELAY_MILLISECONDS = 60;

/** Fill `container` with `total` items. `loadPage(start)` returns a page of them, and `renderItem` a card. */
export function mountVirtualGrid(container, { total, firstPage, loadPage, renderItem, signal }) {
  const grid = h("div.grid");
  const spacer = h("div.virtual", {}, grid);
  const pages = new Map([[0, firstPage]]); // null while a page is loading
  const cards = new Map(); // by item index

  const fetchPages = debounce((start, stop) => {
    for (let page = Math.floor(start / PAGE_SIZE); page * PAGE_SIZE < stop && !signal.aborted; page++) {
      if (pages.has(page)) continue;
      pages.set(page, null);
      if (pages.size > MAX_CACHED_PAGES) pages.delete(pages.keys().next().value);
      loadPage(page * PAGE_SIZE).then((items) => {
        pages.set(page, items);
        updateLayout();
      }, (error) => {
        pages.delete(page);
        if (!signal.aborted) showErrorToast(error.message);
      });
    }
  }, FETCH_DELAY_MILLISECONDS);

  function removeCard(itemIndex) {
    cards.get(itemIndex)?.querySelector("img")?.removeAttribute("src"); // cancels its request
    cards.get(itemIndex)?.remove();
    cards.delete(itemIndex);
  }

  function updateLayout() {
    if (signal.aborted) return;
    const width = spacer.clientWidth + GAP_PIXELS;
    const columnCount = Math.max(2, Math.floor(width / (cellSize.width + GAP_PIXELS)));
    const rowPitch = (width / columnCount - GAP_PIXELS) / cellSize.aspect + CAPTION_PIXELS + GAP_PIXELS;
    const virtualHeight = Math.ceil(total / columnCount) * rowPitch, height = Math.min(virtualHeight, MAX_HEIGHT_PIXELS);
    spacer.style.height = `${height}px`;
    const offset = clamp(-spacer.getBoundingClientRect().top, 0, Math.max(0, height - innerHeight));
    const virtualOffset = virtualHeight > height ? (offset * (virtualHeight - innerHeight)) / (height - innerHeight) : offset;
    const firstRow = Math.max(0, Math.floor(virtualOffset / rowPitch) - OVERSCAN_ROWS);
    const start = firstRow * columnCount;
    const stop = Math.min(total, (Math.ceil((virtualOffset + innerHeight) / rowPitch) + OVERSCAN_ROWS) * columnCount);
    Object.assign(grid.style, {
      gridTemplateColumns: `repeat(${columnCount}, minmax(0, 1fr))`,
      gridAutoRows: `${rowPitch - GAP_PIXELS}px`,
      transform: `translateY(${firstRow * rowPitch - virtualOffset + offset}px)`,
    });
    for (const itemIndex of cards.keys()) if (itemIndex < start || itemIndex >= stop) removeCard(itemIndex);
    for (let itemIndex = stop - 1; itemIndex >= start; itemIndex--) {
      const item = pages.get(Math.floor(itemIndex / PAGE_SIZE))?.[itemIndex % PAGE_SIZE];
      if (cards.has(itemIndex) && !(item && cards.get(itemIndex).matches(".placeholder"))) continue;
      removeCard(itemIndex);
      cards.set(itemIndex, item ? renderItem(item) : h("figure.card.placeholder", {}, h("div.frame")));
      grid.insertBefore(cards.get(itemIndex), cards.get(itemIndex + 1) ?? null);
    }
    fetchPages(start, Math.min(total, stop + PAGE_SIZE / 2));
  }

  container.replaceChildren(spacer);
  for (const type of ["scroll", "resize"]) addEventListener(type, updateLayout, { signal, passive: true });
  updateLayout();
  updateLayout(); // the new height may have added a scroll bar, which reduces the width
}
