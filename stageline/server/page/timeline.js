// A lane for each stage, and in it a bar for each Step. It stays on the last Steps when idle.
const timeline = { pipelines: [], isPaused: false, bars: [], pointedAt: null };
const [AXIS, GAP, CAPTION, NARROW] = [24, 8, 20, 480];

function bubblesOf(steps, stage) {
  const bubbles = [];
  let next = 0;
  for (let [at, end] of timesInFlight(steps)) {
    for (; next < steps.length && steps[next].timings[stage][0] < end; next++) {
      bubbles.push([at, steps[next].timings[stage][0]]);
      at = steps[next].timings[stage][1];
    }
    bubbles.push([at, end]);
  }
  return bubbles.filter(([start, end]) => end > start);
}

// It ends where the first stage let go of the newest Step that is back, while others are in flight.
// Beyond that, a stage would look idle only because its Step has not been reported yet.
function windowOf(steps) {
  const shown = steps.slice(-byId("zoom").value), last = shown.at(-1);
  return [shown[0].timings[0][0], timeline.isBusy ? last.timings[0][1] : last.timings.at(-1)[1]];
}

function nameOf({ name, replica }, main) {
  return [replica, name === "main" ? main : name].filter(Boolean).join(" ");
}

function drawTimeline() {
  const canvas = byId("timeline"), pen = canvas.getContext("2d");
  const style = getComputedStyle(canvas), colour = (name) => style.getPropertyValue(`--${name}`);
  const lanes = timeline.pipelines.flatMap((pipeline) => pipeline.stages.map((stage) => ({ pipeline, stage })));
  // A narrow lane has its name and its bubbles above it, and not at its sides.
  const width = canvas.clientWidth, caption = width < NARROW ? CAPTION : 0;
  const [left, right] = caption ? [0, width] : [lanes[0]?.pipeline.replica ? 130 : 74, width - 94];
  const tall = Math.max(32, Math.min(caption ? 52 : 84, 250 / (lanes.length || 1))) - GAP;
  const pitch = caption + tall + GAP, height = lanes.length * pitch + AXIS;
  canvas.style.height = `${height}px`;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.textBaseline = "middle";
  const write = (text, x, y, name, align = "left", weight = 400) => {
    Object.assign(pen, { fillStyle: colour(name), textAlign: align, font: `${weight} 12px ${style.fontFamily}` });
    pen.fillText(text, x, y);
  };
  const fill = (x, y, wide, high, paint, radius = 0) => {
    pen.fillStyle = paint;
    pen.beginPath();
    pen.roundRect(x, y, wide, high, radius);
    pen.fill();
  };

  const all = timeline.pipelines.flatMap((pipeline) => pipeline.steps).sort((a, b) => a.sent_s - b.sent_s);
  timeline.bars = [];
  if (!all.length) return;
  const [from, to] = windowOf(all);
  const scale = timeScale(all, [from, to], left, right), { xOf } = scale;
  const hatching = hatchingOf(pen, colour("bubble"));

  lanes.forEach(({ pipeline, stage }, lane) => {
    const top = lane * pitch + caption, middle = top + tall / 2;
    fill(left, top, right - left, tall, colour("inset"), 5);
    for (const [start, end] of scale.folds) {
      pen.clearRect(xOf(start), top, xOf(end) - xOf(start), tall);
      for (let y = top + 2; y < top + tall - 2; y += 6) fill(xOf((start + end) / 2) - 0.5, y, 1, 3, colour("dim"));
    }
    let bubbleWidth = 0;
    for (const [start, end] of bubblesOf(pipeline.steps, stage.index)) {
      bubbleWidth += xOf(end) - xOf(start);
      fill(xOf(start), top, xOf(end) - xOf(start), tall, hatching);
    }
    for (const step of pipeline.steps) {
      const [start, end] = step.timings[stage.index], x = xOf(start), wide = xOf(end) - x;
      if (!wide) continue;
      const name = `${nameOf(pipeline, "main")} ${step.sequence}`, drawn = Math.max(0.6, wide - 1);
      const promptShare = step.prompt_tokens / (step.prompt_tokens + step.decode_tokens || 1);
      pen.globalAlpha = timeline.pointedAt && timeline.pointedAt !== name ? 0.35 : 1;
      fill(x, top, drawn, tall, colour(promptShare === 1 ? "prompt" : "decode"), 3);
      if (promptShare) fill(x, top, drawn, tall * promptShare, colour("prompt"), 3);
      const label = `${step.sequence % 100}`;
      if (wide > 19) write(label, x + drawn / 2, middle, "on-fill", "center", 600);
      pen.globalAlpha = 1;
      timeline.bars.push({ x, wide, top, tall, name, step });
    }
    const title = `${nameOf(pipeline, "stage")} ${stage.index}`;
    const level = caption ? top - caption / 2 : middle, ink = stage.is_slowest ? "slow" : "text";
    if (caption) write(stage.is_slowest ? `${title}, slowest` : title, 0, level, ink, "left", 600);
    else write(title, 0, level - 7 * stage.is_slowest, ink, "left", 600);
    if (stage.is_slowest && !caption) write("slowest", 0, level + 8, ink);
    const bubbleShare = bubbleWidth / scale.width;
    write(`${percent(bubbleShare)} bubbles`, width, level, bubbleShare >= 0.1 ? "bubble" : "dim", "right");
  });
  const taken = [];
  for (const { text, x } of labelsOf(scale, from)) {
    const wide = pen.measureText(text).width, start = Math.max(left, Math.min(right - wide, x - wide / 2));
    if (taken.some(([other, end]) => start < end + 12 && other < start + wide + 12)) continue;
    taken.push([start, start + wide]);
    write(text, start, height - AXIS / 2 - 2, "dim");
  }
  if (!timeline.pointedAt) {
    byId("detail").textContent = `A Step keeps its number from stage to stage. The last one ended ${duration(-to)} ago.`;
  }
}

function hatchingOf(pen, colour) {
  const tile = Object.assign(document.createElement("canvas"), { width: 6, height: 6 });
  const own = Object.assign(tile.getContext("2d"), { strokeStyle: colour, lineWidth: 1.3 });
  own.stroke(new Path2D("M-1 7L7 -1M-1 1L1 -1M5 7L7 5"));
  return pen.createPattern(tile, "repeat");
}

function showSteps(overview) {
  if (timeline.isPaused) return;
  Object.assign(timeline, { pipelines: overview.pipelines, isBusy: overview.running > 0 });
  drawTimeline();
}

function pointAt({ offsetX: x, offsetY: y }) {
  const bar = timeline.bars.find((b) => b.x <= x && x <= b.x + b.wide && b.top <= y && y <= b.top + b.tall);
  timeline.pointedAt = bar?.name;
  drawTimeline();
  if (!bar) return;
  const { sequence, prompt_tokens, decode_tokens, timings } = bar.step;
  const times = timings.map(([start, end]) => duration(end - start)).join(" → ");
  byId("detail").textContent = `Step ${sequence}: ${prompt_tokens} prompt and ${decode_tokens} decode tokens, ${times}`;
}

byId("timeline").addEventListener("mousemove", pointAt);
byId("timeline").addEventListener("mouseleave", () => pointAt({}));
byId("zoom").addEventListener("change", drawTimeline);
addEventListener("resize", drawTimeline);
byId("pause").addEventListener("click", ({ target }) => {
  timeline.isPaused = !timeline.isPaused;
  target.textContent = timeline.isPaused ? "Resume" : "Pause";
});
