// xcompat's tab in ComfyUI's sidebar. Text from logs and devices enters the page only through textContent.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const STYLE = `
.xcompat { box-sizing: border-box; height: 100%; overflow-y: auto; padding: 16px; font-size: 14px; line-height: 1.45;
  color: var(--fg-color); overflow-wrap: anywhere; --tone: #8a8f98; }
.xcompat .good { --tone: #2e9e5b; }
.xcompat .doubtful { --tone: #d08a12; }
.xcompat .bad { --tone: #dc4a44; }
.xcompat h2, .xcompat h3, .xcompat h4, .xcompat p { margin: 0; }
.xcompat h2 { display: flex; align-items: center; gap: 8px; font-size: 18px; font-weight: 600; }
.xcompat h2 i { color: var(--tone); font-size: 20px; }
.xcompat h3 { font-size: 12px; font-weight: 600; letter-spacing: .04em; text-transform: uppercase; opacity: .75; }
.xcompat h4 { font-size: 14px; font-weight: 600; }
.xcompat section { display: flex; flex-direction: column; gap: 8px; margin-bottom: 18px; }
.xcompat .card { display: flex; flex-direction: column; gap: 6px; padding: 10px 12px; border-radius: 6px;
  border-left: 3px solid var(--tone); background: color-mix(in srgb, var(--tone) 13%, transparent); }
.xcompat .card button { align-self: flex-start; }
.xcompat .quiet { font-size: 13px; opacity: .75; }
.xcompat summary { cursor: pointer; }
.xcompat details p { margin-top: 6px; }
.xcompat .row { display: flex; flex-wrap: wrap; gap: 8px; }
.xcompat .row button { flex: 1 1 auto; }
.xcompat code { padding: 0 3px; border-radius: 3px; background: #8883; font-size: 13px; }
.xcompat button { padding: 7px 12px; border: 1px solid #8886; border-radius: 6px; background: transparent;
  color: inherit; font: inherit; cursor: pointer; }
.xcompat button.main { border-color: transparent; background: #0b72d9; color: #fff; font-weight: 600; }
.xcompat button:hover:enabled { box-shadow: inset 0 0 0 40px #8882; }
.xcompat button:disabled { opacity: .45; cursor: default; }
.xcompat progress, .xcompat textarea { box-sizing: border-box; width: 100%; accent-color: #0b72d9; }
`;
const ICONS = { good: "pi-check-circle", doubtful: "pi-exclamation-circle", bad: "pi-times-circle" };
const SEVERITIES = { good: "success", doubtful: "warn", bad: "error" };
const SHOWN = "xcompat.shown";

const root = element("div", "xcompat");
const unfolded = new Set();
let state = null;
let unreachable = false;
let reportToCopy = null;
let refreshing = null;
let stale = false;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

function text(tag, words, className = "") {
  const made = element(tag, className);
  made.textContent = words;
  return made;
}

// `Backticks` mark something to type.
function paragraph(words, className = "") {
  return element("p", className, ...words.split(/`([^`]+)`/).map((part, index) => text(index % 2 ? "code" : "span", part)));
}

function toast(severity, summary, detail) {
  app.extensionManager.toast.add({ severity, summary: `xcompat: ${summary}`, detail, life: 10000 });
}

async function ask(route, method = "GET") {
  const response = await api.fetchApi(`/xcompat/${route}`, { method });
  const body = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(body.error ?? `The app answered with error ${response.status}.`);
  return body;
}

function button(label, action, { main = false, enabled = true } = {}) {
  const made = text("button", label, main ? "main" : "");
  made.disabled = !enabled;
  made.onclick = async () => {
    try {
      await action();
    } catch (error) {
      toast("error", `${label} did not work`, error.message);
    }
    await refresh();
  };
  return made;
}

const post = (route) => () => ask(route, "POST");

async function copyReport() {
  const report = (await ask("report")).text;
  try {
    await navigator.clipboard.writeText(report);
    toast("success", "Report copied", "User names, home folders and host names are removed.");
  } catch {
    reportToCopy = report; // A page from another machine, without https, has no clipboard.
  }
}

function card(tone, title, lines, ...more) {
  return element("div", `card ${tone}`, title && text("h4", title), ...lines.map((line) => paragraph(line)), ...more);
}

function section(title, ...children) {
  return children.some(Boolean) && element("section", "", title && text("h3", title), ...children);
}

function bar({ done, total } = {}) {
  const made = element("progress", "");
  if (total) Object.assign(made, { max: total, value: done });
  return made;
}

function heading({ tone, headline, detail, card: name }) {
  const title = element("h2", tone, element("i", `pi ${ICONS[tone]}`), text("span", headline));
  return section("", title, paragraph(detail), name && text("p", `Tested on: ${name}`, "quiet"));
}

function activity() {
  const { step } = state;
  const stage = step ? [step.total ? `${step.stage} (${step.done} of ${step.total})` : step.stage] : [];
  if (state.activity === "checking") {
    return [card("", "Checking this image", ["This takes much longer than usual.", ...stage], bar())];
  }
  if (state.activity === "testing" || step) return [card("", "Testing this machine", stage, bar(step ?? {}))];
  if (state.activity === "armed") {
    const run = button("Run it now", () => app.queuePrompt(0), { main: true });
    const choices = element("div", "row", run, button("Cancel", post("cancel")));
    return [card("", "Your next image will be checked", ["Run the workflow that goes wrong."], choices)];
  }
  const offered = state.notices.some((notice) => notice.offers_check);
  return offered ? [] : [checkButton(), text("p", "For a black, noisy or failing image.", "quiet")];
}

function checkButton() {
  return button("Check my next image", post("check"), { main: true, enabled: state.active });
}

function folded(id, lines) {
  const made = element("details", "quiet", text("summary", "Details"), ...lines.map((line) => paragraph(line)));
  made.open = unfolded.has(id);
  made.ontoggle = () => (made.open ? unfolded.add(id) : unfolded.delete(id));
  return made;
}

function notice({ id, tone, title, lines, details, offers_check }) {
  const more = details.length > 0 && folded(id, details);
  return card(tone, title, lines, more, offers_check && state.activity === "idle" && checkButton());
}

function learned({ id, title, call, reason }) {
  return Object.assign(card("", title, [reason], button("Forget", post(`forget/${id}`))), { title: call });
}

function reportBox() {
  const box = Object.assign(text("textarea", reportToCopy), { readOnly: true, rows: 8 });
  box.onfocus = () => box.select();
  return section("", text("p", "Click the report and press Ctrl+C.", "quiet"), box);
}

function draw() {
  if (unreachable || !state) {
    const lines = ["If it has crashed, start it again: xcompat then looks for a way around the crash."];
    return root.replaceChildren(unreachable ? card("doubtful", "The app does not answer", lines) : bar());
  }
  const again = button("Test again", post("test"), { enabled: state.activity === "idle" });
  const parts = [
    heading(state.standing),
    section("", ...activity()),
    section("", ...state.notices.map(notice)),
    section("What xcompat found and does", ...state.changes.map((line) => card("", "", [line]))),
    section("Learned from your own runs", ...state.learned.map(learned)),
    section("", element("div", "row", button("Copy report", copyReport), again)),
    reportToCopy && reportBox(),
    text("p", `xcompat ${state.version}`, "quiet"),
  ];
  root.replaceChildren(...parts.filter(Boolean));
}

// Once for each notice, however often the page is loaded.
function announce() {
  const shown = sessionStorage.getItem(SHOWN) ?? "";
  for (const { id, tone, title, urgent } of state.notices) {
    if (urgent && !shown.includes(id) && !root.isConnected) {
      toast(SEVERITIES[tone], title, "Open the xcompat tab, the shield in the sidebar.");
    }
  }
  sessionStorage.setItem(SHOWN, state.notices.map(({ id }) => id).join());
}

// A test reports many steps a second, so those that come during one request share the next.
function refresh() {
  stale = true;
  refreshing ??= (async () => {
    while (stale) {
      stale = false;
      state = await ask("state").catch(() => null);
      unreachable = !state;
      draw();
      if (state) announce();
    }
  })().finally(() => (refreshing = null));
  return refreshing;
}

app.registerExtension({
  name: "xcompat.panel",
  setup() {
    document.head.append(text("style", STYLE));
    app.extensionManager.registerSidebarTab({
      id: "xcompat",
      icon: "pi pi-shield",
      title: "xcompat",
      tooltip: "xcompat: is the graphics card working?",
      type: "custom",
      render(container) {
        container.replaceChildren(root);
        reportToCopy = null;
        draw();
        refresh();
      },
    });
    for (const event of ["xcompat", "reconnecting", "reconnected"]) api.addEventListener(event, refresh);
    refresh();
  },
});
