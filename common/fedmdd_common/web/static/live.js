// Polls the page and patches the DOM without a reload, and submits POST forms to the JSON API.
"use strict";

let currentETag = null;
let pollTimer = null;
let latestRefreshId = 0;

// A page that changes only through its own forms is not polled.
const isStaticPage = () => document.querySelector("main [data-static]");

// Update `currentNode` in place to match `newNode`, preserving focus, scroll positions and form input.
function patchNode(currentNode, newNode) {
  if (currentNode.nodeType !== Node.ELEMENT_NODE) {
    if (currentNode.nodeValue !== newNode.nodeValue) currentNode.nodeValue = newNode.nodeValue;
    return;
  }
  if (currentNode.matches("[data-preserve]")) return;
  if (currentNode.matches(".chart")) {
    if (currentNode.dataset.figure !== newNode.dataset.figure) currentNode.classList.remove("drawn");
    currentNode.dataset.figure = newNode.dataset.figure;
    return;
  }
  for (const name of currentNode.getAttributeNames()) {
    if (name !== "open" && !newNode.hasAttribute(name)) currentNode.removeAttribute(name);
  }
  for (const { name, value } of newNode.attributes) {
    if (currentNode.getAttribute(name) !== value) currentNode.setAttribute(name, value);
  }
  const getNodeKey = (node) => `${node.nodeName} ${node.id || node.ariaLabel || ""} ${node.matches?.(".chart")}`;
  const unmatchedChildren = Map.groupBy(currentNode.childNodes, getNodeKey);
  const pairs = [...newNode.childNodes].map((child) => [unmatchedChildren.get(getNodeKey(child))?.shift(), child]);
  for (const staleChild of [...unmatchedChildren.values()].flat()) {
    staleChild.querySelectorAll?.(".js-plotly-plot").forEach((chart) => Plotly.purge(chart));
    staleChild.remove();
  }
  pairs.forEach(([matchedChild, child], index) => {
    if (matchedChild) patchNode(matchedChild, child);
    const node = matchedChild ?? child;
    if (currentNode.childNodes[index] !== node) currentNode.insertBefore(node, currentNode.childNodes[index] ?? null);
  });
}

// Fetch the page, apply its changes, and schedule the next poll. A newer call supersedes one in progress.
async function refreshPage() {
  clearTimeout(pollTimer);
  const refreshId = ++latestRefreshId;
  const startTime = performance.now();
  let isConnectionLost = false;
  try {
    const headers = { Accept: "text/html", ...(currentETag && { "If-None-Match": currentETag }) };
    const response = await fetch(location.href, { headers, signal: AbortSignal.timeout(20_000) });
    if (response.status === 401) return location.reload();
    isConnectionLost = response.status >= 500;
    if (response.ok) {
      const newDocument = new DOMParser().parseFromString(await response.text(), "text/html");
      if (refreshId !== latestRefreshId) return;
      patchNode(document.querySelector("main"), newDocument.querySelector("main"));
      document.title = newDocument.title;
      currentETag = response.headers.get("ETag");
      await drawCharts();
    }
  } catch (error) {
    isConnectionLost = true;
    console.warn(error);
  }
  if (refreshId !== latestRefreshId) return;
  document.getElementById("connection-lost").hidden = !isConnectionLost;
  document.body.classList.toggle("connection-lost", isConnectionLost);
  // Poll less often when updates are slow, and not at all while the tab is hidden.
  const delayMilliseconds = Math.min(5000, Math.max(1000, 4 * (performance.now() - startTime)));
  if (!isStaticPage()) pollTimer = setTimeout(() => document.hidden || refreshPage(), delayMilliseconds);
}

// Show `message` in the notice above the page, or hide the notice if `message` is empty.
function showMessage(message, cssClass) {
  const notice = document.getElementById("form-message");
  Object.assign(notice, { textContent: message, className: `notice ${cssClass}`, hidden: !message });
}

// Handlers of a successful response, by the value of the form's data-on-success attribute.
const successHandlers = {
  downloadInvitation({ name, hours, invitation }, form) {
    const filename = `${name.replaceAll(" ", "-")}.invitation`;
    const href = URL.createObjectURL(new Blob([invitation], { type: "application/octet-stream" }));
    Object.assign(document.createElement("a"), { href, download: filename }).click();
    form.reset();
    showMessage(`Downloaded ${filename}, valid for one use within ${hours} hours. Send it to ${name} over a private channel, `
      + `then delete your copy.\nAt the site, run: fedmdd node join ${filename} --data DATA`, "good");
  },
  openRunPage: ({ id }) => location.assign(`/runs/${id}`),
  reloadPage: () => location.reload(),
  openLocation: ({ url }) => location.assign(url),
};

// POST `form` with its fields as query parameters and its file as the body. Throws an Error on failure.
async function submitForm(form) {
  const query = new URLSearchParams();
  let body = null;
  for (const [name, value] of new FormData(form)) {
    if (value instanceof File && value.name) {
      body = value;
      query.set("name", value.name.replace(/\.toml$/i, "").slice(0, 80));
    } else if (typeof value === "string" && value.trim()) {
      query.set(name, value.trim());
    }
  }
  const maxBytes = Number(form.dataset.maxBytes);
  if (body?.size === 0) throw new Error(`${body.name} is empty.`);
  if (body?.size > maxBytes) throw new Error(`${body.name} is larger than the limit of ${maxBytes.toLocaleString("en")} bytes.`);
  const options = { method: "POST", headers: { "X-Fedmdd-Page": "1" }, body };
  const response = await fetch(`${form.getAttribute("action")}?${query}`, options).catch(() => {
    throw new Error("fedmdd did not respond. Check that it is running, and try again.");
  });
  const responseBody = await response.json().catch(() => ({ error: "fedmdd had an internal error. See its log for details." }));
  if (responseBody.error) throw new Error(responseBody.error);
  successHandlers[form.dataset.onSuccess]?.(responseBody, form);
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if ((event.submitter?.formMethod || form.method) !== "post") return;
  event.preventDefault();
  if (form.isSubmitting || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  form.isSubmitting = true;
  showMessage("", "");
  await submitForm(form).catch((error) => showMessage(error.message, "bad"));
  form.isSubmitting = false;
  refreshPage();
});

// Enable only the fieldset of the selected job. A disabled fieldset is hidden and is not submitted.
function showJobOptions() {
  const job = document.querySelector("#start [name=job]")?.value;
  for (const fieldset of document.querySelectorAll("#start fieldset")) fieldset.disabled = fieldset.dataset.job !== job;
}

document.addEventListener("change", showJobOptions);
addEventListener("pageshow", showJobOptions);
document.addEventListener("visibilitychange", () => document.hidden || refreshPage());
drawCharts().finally(() => isStaticPage() || (pollTimer ??= setTimeout(refreshPage, 1000)));
