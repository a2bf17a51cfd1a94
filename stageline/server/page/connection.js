// Polls the server, and says at the top of the page what is wrong with it or with the pipeline.
const [POLL_MS, LATE_MS, GIVE_UP_MS, NEWS_MS] = [500, 3000, 15000, 60000];
const BELOW_PLAN = "The pipeline is below its plan. It grows again when a node is back or is restored.";
const connection = { overview: null, heardAt: null, eventsSeenAt: new Map() };

function showState(state, lines) {
  Object.assign(byId("state"), { textContent: state, className: state });
  Object.assign(byId("notice"), { hidden: !lines.length, className: state });
  document.body.dataset.state = state;
  // A screen reader reads an alert out whenever it is rewritten.
  if (byId("notice-lines").textContent !== lines.join("")) {
    byId("notice-lines").replaceChildren(...lines.map((line) => make("p", "", line)));
  }
  const wasHidden = byId("unlock").hidden;
  byId("unlock").hidden = state !== "locked";
  if (wasHidden && state === "locked" && !byId("prompt").value) byId("key").focus();
}

function showOutage(state, ...lines) {
  showState(state, lines);
  readings.length = 0;
  byId("view").classList.add("old");
  byId("age").hidden = !connection.heardAt;
  byId("age").textContent = `These figures are old: they are from ${timeOfDay(connection.heardAt)}.`;
}

// The events since a pipeline was last whole, and any that came in the last minute.
// They are timed by their arrival, since the server's clock may differ from the browser's.
function newsOf(events) {
  const before = connection.eventsSeenAt, now = connection.heardAt ? Date.now() : 0;
  connection.eventsSeenAt = new Map(events.map(({ time }) => [time, before.get(time) ?? now]));
  const recovered = events.findLastIndex(({ kind }) => kind === "recovered");
  const isOpen = ({ kind }, index) => index > recovered && ["failure", "waiting", "stopped"].includes(kind);
  const isRecent = ({ time }) => Date.now() - connection.eventsSeenAt.get(time) < NEWS_MS;
  return events.filter((event, index) => isOpen(event, index) || isRecent(event)).slice(-3);
}

function showOverview(overview) {
  const { ready, error, events } = overview, news = newsOf(events).map(eventLine);
  Object.assign(connection, { overview, heardAt: Date.now() });
  if (error) showState("stopped", ["The pipeline has stopped.", error]);
  else if (ready) showState("ready", overview.below_plan ? [BELOW_PLAN, ...news] : news);
  else if (overview.replicas) showState("recovering", ["No replica is ready. Replies go on when one is.", ...news]);
  else showState("recovering", ["The pipeline is recovering. Replies go on when it is back.", ...news]);
  byId("view").classList.remove("old");
  byId("age").hidden = true;
  byId("model").textContent = overview.model;
  for (const show of [showFigures, showStages, showTiers, showSteps, showEvents]) show(overview);
}

async function refresh() {
  const key = sessionStorage.getItem("key");
  const showSilence = () => showOutage("silent", "The server is not answering.", "It may be frozen or overloaded.");
  const late = setTimeout(showSilence, LATE_MS);
  let overview;
  try {
    overview = await (await call("status?steps", { signal: AbortSignal.timeout(GIVE_UP_MS) })).json();
  } catch (error) {
    if (key !== sessionStorage.getItem("key")) return;
    if (error.status === 401) return showOutage("locked", error.message, "Enter the one that it was started with, or that it printed.");
    if (["TimeoutError", "AbortError"].includes(error.name)) return showSilence();
    const reason = error instanceof Refusal ? error.message : "It has stopped, or the network is down.";
    return showOutage("unreachable", "The server cannot be reached.", reason);
  } finally {
    clearTimeout(late);
  }
  showOverview(overview);
}

(async function poll() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
})();

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("key").select();
  showState("locked", ["Checking the key…"]);
});
