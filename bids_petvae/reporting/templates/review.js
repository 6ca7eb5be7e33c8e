// The review view: keep or exclude each scan, and download the list that --exclude reads.

const STORAGE_KEY = `bids_petvae review ${location.pathname} ${document.title}`;
const DECISIONS_BY_KEY = { k: "keep", x: "exclude", e: "exclude", u: "" };
const STEPS_BY_KEY = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 };

const getPart = (name) => document.querySelector(`#review [data-part=${name}]`);
const container = document.querySelector(".review-cards");
const cards = [...container.children];
let decisions = {};
let isStorageAvailable = true;

// The status is part of the key, so that a choice expires once a run has applied it.
const getKey = ({ dataset }) => `${dataset.status} ${dataset.file}`;

const getDecision = (card) => decisions[getKey(card)] || (card.dataset.status === "listed" ? "exclude" : "");

function showDecision(card) {
  card.dataset.decision = getDecision(card);
  for (const button of card.querySelectorAll("button")) button.ariaPressed = button.value === card.dataset.decision;
}

function showCounts() {
  const countDecision = (decision) => cards.filter((card) => getDecision(card) === decision).length;
  const pendingCount = cards.filter((card) => card.dataset.status === "flagged" && !getDecision(card)).length;
  const warning = isStorageAvailable ? "" : ". This browser blocks storage, so a reload discards your choices.";
  getPart("counts").value = `${countDecision("keep")} kept, ${countDecision("exclude")} to exclude, ${pendingCount} to review${warning}`;
}

function loadDecisions() {
  try {
    const stored = JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? {};
    decisions = Object.fromEntries(cards.map(getKey).filter((key) => stored[key]).map((key) => [key, stored[key]]));
  } catch {
    isStorageAvailable = false;
  }
  cards.forEach(showDecision);
  showCounts();
}

function setDecision(card, decision) {
  if (decision && !card.querySelector(`button[value=${decision}]`)) return;
  decisions[getKey(card)] = decision;
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(decisions));
  } catch {
    isStorageAvailable = false;
  }
  showDecision(card);
  showCounts();
}

function moveFocus(card, step) {
  const visibleCards = cards.filter((other) => !other.hidden);
  const next = visibleCards[visibleCards.indexOf(card) + step];
  next?.focus({ preventScroll: true });
  next?.scrollIntoView({ block: "nearest" });
}

// Only one card is in the tab order, so that the Tab key enters the list where the user left it.
function setTabStop(card) {
  for (const other of container.querySelectorAll("article[tabindex='0']")) other.tabIndex = -1;
  card.tabIndex = 0;
}

// List the current --exclude entries, which may cover other scans too, and the new exclusions. An
// entry with a kept scan is replaced by its other scans.
function listExcludedRows() {
  const cardsByEntry = Map.groupBy(cards, (card) => card.dataset.entry);
  const rows = [];
  const coveredCards = new Set();
  for (const entry of JSON.parse(getPart("entries").textContent)) {
    const candidates = cardsByEntry.get(entry.text) ?? [];
    if (candidates.some((card) => getDecision(card) === "keep")) continue;
    rows.push([entry.scan, entry.visit, entry.file, "listed before"]);
    candidates.forEach((card) => coveredCards.add(card));
  }
  for (const card of cards.filter((card) => getDecision(card) === "exclude" && !coveredCards.has(card))) {
    const reasons = [...card.querySelectorAll("li")].map((item) => item.textContent).join(" ");
    rows.push([card.dataset.scan, null, card.dataset.file, reasons]);
  }
  return rows;
}

function downloadList() {
  const formatRow = (cells) => `${cells.map((cell) => (cell ?? "n/a").replace(/[\t\r\n]/g, " ")).join("\t")}\n`;
  const lines = [["scan", "session_id", "file", "reason"], ...listExcludedRows()].map(formatRow);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(lines, { type: "text/tab-separated-values" }));
  link.download = "exclude.tsv";
  link.click();
}

container.addEventListener("click", ({ target }) => {
  const card = target.closest("article");
  if (!card || !target.matches("button")) return;
  setDecision(card, target.value);
  card.focus({ preventScroll: true });
});

container.addEventListener("focusin", ({ target }) => {
  const card = target.closest("article");
  if (card) setTabStop(card);
});

container.addEventListener("keydown", (event) => {
  const card = event.target.closest("article");
  if (!card || event.ctrlKey || event.metaKey || event.altKey) return;
  const decision = DECISIONS_BY_KEY[event.key.toLowerCase()];
  const step = decision ? 1 : STEPS_BY_KEY[event.key];
  if (decision === undefined && !step) return;
  event.preventDefault();
  if (decision !== undefined) setDecision(card, decision);
  if (step) moveFocus(card, step);
});

getPart("filter").addEventListener("change", ({ target }) => {
  for (const card of cards) card.hidden = Boolean(target.value) && card.dataset.status !== target.value;
  setTabStop(cards.find((card) => !card.hidden));
});
getPart("download").addEventListener("click", downloadList);
addEventListener("storage", loadDecisions); // a choice in another tab
loadDecisions();
