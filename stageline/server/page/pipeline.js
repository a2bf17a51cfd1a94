// Polls the server, and shows its figures, its stages and its events.
const POLL_MS = 500;
const readings = []; // of generated tokens, over the last few seconds

function tokensPerSecond(generated) {
  readings.push([performance.now() / 1000, generated]);
  readings.splice(0, readings.length - 8);
  const [[from, before], [to, after]] = [readings[0], readings.at(-1)];
  return to > from ? Math.max(0, after - before) / (to - from) : 0;
}

function showFigures(o) {
  const figures = [
    ["Tokens a second", count(tokensPerSecond(o.generated_tokens)), `${count(o.generated_tokens)} in all`],
    ["First token", duration(o.first_token_s), `then ${duration(o.token_s)} each`],
    ["Running", count(o.running), `${count(o.waiting)} waiting`],
    ["KV in use", percent(o.used_kv_tokens / o.kv_tokens), `of ${count(o.kv_tokens)} tokens`],
    ["Cache hits", percent(o.cached_tokens / (o.prompt_tokens || 1)), `${count(o.cached_tokens)} tokens`],
    ["Recoveries", count(o.recoveries), `${count(o.preemptions)} preemptions`],
  ];
  byId("figures").replaceChildren(...figures.map(([name, value, more]) =>
    make("div", "", make("dt", "", name), make("dd", "", value, make("small", "", more)))));
}

function stageCard(stage, numLayers) {
  const { first_layer: first, last_layer: last } = stage, level = make("i", "");
  const layers = Array.from({ length: numLayers }, (_, i) => make("i", first <= i && i <= last ? "own" : ""));
  const row = (...cells) => make("div", "row", ...cells);
  level.style.width = percent(stage.busy_share);
  return make("div", stage.is_slowest ? "stage slowest" : "stage",
    row(make("b", "", `Stage ${stage.index}`), make("span", "badge", stage.is_slowest ? "slowest" : "")),
    make("div", "place", `${stage.node} · ${stage.device} · pid ${stage.pid}`),
    make("div", "layers", ...layers),
    row(make("span", "", `layers ${first}–${last}`), make("small", "", `${count(stage.weight_bytes / 2 ** 20)} MiB`)),
    make("div", "meter", level),
    row(make("span", "", `${percent(stage.busy_share)} busy`), make("small", "", `${duration(stage.step_s)} a Step`)));
}

function showStages(o) {
  byId("summary").textContent = `context ${count(o.context)} · ${o.exact ? "exact" : "not exact"}`;
  byId("pipelines").replaceChildren(...o.pipelines.flatMap(({ name, stages }) => [
    ...(o.pipelines.length > 1 ? [make("h3", "", `${name} pipeline`)] : []),
    make("div", "pipeline", ...stages.map((stage) => stageCard(stage, stages.at(-1).last_layer + 1))),
  ]));
}

function showEvents(o) {
  const lines = o.events.map(({ time, message }) => `${new Date(1000 * time).toLocaleTimeString()}  ${message}`);
  if (o.error) lines.push(o.error);
  byId("history").hidden = !lines.length;
  byId("events").replaceChildren(...lines.slice(-6).reverse().map((line) => make("li", "", line)));
}

function showState(state) {
  Object.assign(byId("state"), { textContent: state, className: state });
}

async function refresh() {
  let overview;
  try {
    overview = await (await call("status?steps")).json();
  } catch {
    return showState(byId("unlock").hidden ? "unreachable" : "locked");
  }
  byId("model").textContent = overview.model;
  showState(overview.ready ? "ready" : overview.error ? "stopped" : "recovering");
  for (const show of [showFigures, showStages, showSteps, showEvents]) show(overview);
}

(async function poll() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
})();
