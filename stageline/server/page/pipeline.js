// The server's figures, its stages and its events.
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
    ["KV in use", percent(o.used_kv_tokens / (o.kv_tokens || 1)), `of ${count(o.kv_tokens)} tokens`],
    ["Cache hits", percent(o.cached_tokens / (o.prompt_tokens || 1)), `${count(o.cached_tokens)} tokens`],
    ["Recoveries", count(o.recoveries), `${count(o.preemptions)} preemptions`],
  ];
  byId("figures").replaceChildren(...figures.map(([name, value, more]) =>
    make("div", "", make("dt", "", name), make("dd", "", value, make("small", "", more)))));
}

// A key that may not see the tiers is given none.
function showTiers({ hit_tokens: hits, stored_bytes: stored }) {
  const total = Object.values(hits).reduce((sum, tokens) => sum + tokens, 0);
  byId("store").hidden = !Object.keys(hits).length;
  byId("tiers").replaceChildren(...Object.entries(hits).map(([tier, tokens]) =>
    make("div", "", make("dt", "", tier), make("dd", "", count(tokens),
      make("small", "", `${percent(tokens / (total || 1))} of hits`),
      make("small", "", tier in stored ? `${size(stored[tier])} held` : "")))));
}

// While any stage is missing, the others have nothing to do.
function conditionOf(stage, { ready, error }) {
  if (stage.is_lost) return "lost";
  if (!ready) return error ? "stopped" : "waiting";
  return stage.is_slowest ? "slowest" : "";
}

function stageCard(stage, numLayers, condition) {
  const { first_layer: first, last_layer: last } = stage, level = make("i", "");
  const layers = Array.from({ length: numLayers }, (_, i) => make("i", first <= i && i <= last ? "own" : ""));
  const row = (...cells) => make("div", "row", ...cells);
  const numa = stage.numa_nodes.length ? ` · NUMA ${stage.numa_nodes.join(", ")}` : "";
  level.style.width = percent(stage.busy_share);
  return make("div", `stage ${condition}`,
    row(make("b", "", `Stage ${stage.index}`), make("span", "badge", condition)),
    make("div", "place", `${stage.node} · ${stage.device}${numa} · pid ${stage.pid}`),
    make("div", "layers", ...layers),
    row(make("span", "", `layers ${first}–${last}`), make("small", "", `${count(stage.weight_bytes / 2 ** 20)} MiB`)),
    make("div", "meter", level),
    row(make("span", "", `${percent(stage.busy_share)} busy`), make("small", "", `${duration(stage.step_s)} a Step`)));
}

function showStages(o) {
  const nodes = ["spares", "drained"].filter((key) => o[key].length).map((key) => `${key}: ${o[key].join(", ")}`);
  const fleet = o.replicas ? [`${count(o.replicas.length)} replica${o.replicas.length === 1 ? "" : "s"}`] : [];
  byId("summary").textContent = [...fleet, `context ${count(o.context)}`, o.exact ? "exact" : "not exact", ...nodes].join(" · ");
  byId("pipelines").replaceChildren(...o.pipelines.flatMap(({ name, replica, stages }) => [
    ...(replica ? [make("h3", "", `replica ${replica}${name === "main" ? "" : `, ${name} pipeline`}`)]
      : o.pipelines.length > 1 ? [make("h3", "", `${name} pipeline`)] : []),
    make("div", "pipeline", ...stages.map((stage) =>
      stageCard(stage, stages.at(-1).last_layer + 1, conditionOf(stage, o)))),
  ]));
}

const eventLine = ({ time, message }) => `${timeOfDay(1000 * time)}  ${message}`;

function showEvents({ events }) {
  byId("history").hidden = !events.length;
  byId("events").replaceChildren(...events.slice(-6).reverse().map((event) => make("li", "", eventLine(event))));
}
