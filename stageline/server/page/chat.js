// The chat box, on /v1/chat/completions.
const chat = { messages: [], stopper: null };

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (held + piece.value).split("\n");
    held = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

async function ask(text) {
  const list = byId("messages"), asked = [...chat.messages, { role: "user", content: text }];
  const [reasoning, content, remark] = [make("div", "reasoning"), make("div", "content"), make("small", "", "…")];
  const reply = make("div", "message assistant", reasoning, content, remark);
  list.append(make("div", "message user", text), reply);
  list.scrollTop = list.scrollHeight;
  chat.stopper = new AbortController();
  byId("send").textContent = "Stop";
  const began = performance.now();
  const body = { messages: asked, temperature: 0.6, stream: true, stream_options: { include_usage: true } };
  try {
    const options = { method: "POST", body: JSON.stringify(body), signal: chat.stopper.signal };
    for await (const { error, usage, choices } of chunksOf(await call("v1/chat/completions", options))) {
      if (error) throw new Error(error.message);
      const isAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 40, delta = choices[0]?.delta;
      if (delta?.reasoning_content) reasoning.append(delta.reasoning_content);
      if (delta?.content) content.append(delta.content);
      if (usage) remark.textContent = `${usage.completion_tokens} tokens in ${duration((performance.now() - began) / 1000)}`;
      if (isAtEnd) list.scrollTop = list.scrollHeight;
    }
  } catch (error) {
    const wasStopped = error.name === "AbortError";
    Object.assign(remark, { textContent: wasStopped ? "stopped" : error.message, className: wasStopped ? "" : "failure" });
  }
  if (reply.isConnected && content.textContent) {
    chat.messages = [...asked, { role: "assistant", content: content.textContent }];
  }
  chat.stopper = null;
  byId("send").textContent = "Send";
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  if (chat.stopper) return chat.stopper.abort();
  const text = byId("prompt").value.trim();
  byId("prompt").value = "";
  if (text) ask(text);
});

byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!chat.stopper) byId("ask").requestSubmit();
});

byId("clear").addEventListener("click", () => {
  chat.stopper?.abort();
  chat.messages = [];
  byId("messages").replaceChildren();
});
