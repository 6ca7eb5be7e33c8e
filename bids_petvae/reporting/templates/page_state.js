// Restore the expanded sections, row orders and scroll positions after back navigation or a reload.
// A browser does not cache the state of a page that it opened from a file.

const detailElements = [...document.querySelectorAll("details")];
const scrollBoxes = [...document.querySelectorAll(".scroll, .review-cards")];
const menus = [...document.querySelectorAll("#review select")];
const tables = [...document.querySelectorAll("table:has(th button)")].map((table) => ({
  headers: [...table.tHead.rows[0].cells],
  body: table.tBodies[0],
  initialRows: [...table.tBodies[0].rows],
}));
// The counts identify the layout, which a rerun can change.
const counts = [detailElements, scrollBoxes, menus, ...tables.map((table) => table.initialRows)].map((list) => list.length);
const STORAGE_KEY = `bids_petvae state ${location.pathname} ${counts}`;

function getTableState({ headers, body, initialRows }) {
  if (!headers.some((header) => header.ariaSort)) return null;
  const indices = new Map(initialRows.map((row, index) => [row, index]));
  return { sorts: headers.map((header) => header.ariaSort), order: [...body.rows].map((row) => indices.get(row)) };
}

function saveState() {
  const state = {
    isOpen: detailElements.map((element) => element.open),
    menuValues: menus.map((menu) => menu.value),
    tables: tables.map(getTableState),
    boxOffsets: scrollBoxes.map((box) => [box.scrollLeft, box.scrollTop]),
    pageOffset: [scrollX, scrollY],
  };
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify(state));
}

function restoreState(state) {
  detailElements.forEach((element, index) => { element.open = state.isOpen[index]; });
  menus.forEach((menu, index) => {
    menu.value = state.menuValues[index];
    menu.dispatchEvent(new Event("change"));
  });
  tables.forEach(({ headers, body, initialRows }, tableIndex) => {
    const tableState = state.tables[tableIndex];
    if (!tableState) return;
    headers.forEach((header, index) => { header.ariaSort = tableState.sorts[index]; });
    body.append(...tableState.order.map((index) => initialRows[index]));
  });
  scrollBoxes.forEach((box, index) => box.scrollTo(...state.boxOffsets[index]));
  scrollTo(...state.pageOffset);
}

addEventListener("pagehide", saveState);
addEventListener("load", () => {
  const state = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
  const [navigation] = performance.getEntriesByType("navigation");
  if (state && (navigation.type !== "navigate" || !location.hash)) restoreState(state);
});
