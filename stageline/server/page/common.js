// Text from the server or the model reaches the page only as text nodes, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);
const count = (value) => Math.round(value).toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds >= 1) return `${seconds.toFixed(1)} s`;
  return `${(1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
}

// Paths are relative, so that the page also works under a proxy's prefix.
async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", "X-Stageline-Page": "1" };
  if (key) headers.Authorization = `Bearer ${key.replace(/[^!-~]/g, "?")}`;
  const response = await fetch(path, { ...options, headers });
  byId("unlock").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
});
