// Draws each element of the class "chart" from its data-figure attribute, in the colours of the page's theme.
// Also exports charts as SVG and tables as CSV.
"use strict";

// An exported figure is for publication, so it uses colours for a white background in either theme.
const EXPORT_COLOURS = { "--line": "#e0e4ea", "--ink": "#1a212b", "--soft": "#1a212b", "--card": "#fff" };

// Return the Plotly figure of `element`, styled by the CSS colour variables unless `colours` overrides them.
function buildFigure(element, colours = {}) {
  const style = getComputedStyle(element);
  const getColour = (name) => colours[name] ?? style.getPropertyValue(name).trim();
  const axis = {
    gridcolor: getColour("--line"), zeroline: false, automargin: true, fixedrange: true,
    ticklabelstandoff: 4, title: { standoff: 8, font: { size: 12 } },
  };
  const template = {
    data: { heatmap: [{ textfont: { color: getColour("--ink") } }] },
    layout: {
      font: { family: style.fontFamily, size: 12, color: getColour("--soft") },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      margin: { l: 8, r: 8, t: 8, b: 8 },
      dragmode: false,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
      hoverlabel: { bgcolor: getColour("--card"), bordercolor: getColour("--line"), font: { color: getColour("--ink") }, namelength: -1 },
      uirevision: "kept",
      xaxis: axis,
      yaxis: axis,
    },
  };
  const { data, layout } = JSON.parse(element.dataset.figure);
  return { data, layout: { ...layout, template, width: element.clientWidth } };
}

function drawChart(element) {
  const { data, layout } = buildFigure(element);
  element.style.height = `${layout.height}px`;
  return Plotly.react(element, data, layout, { displayModeBar: false }).then(() => element.classList.add("drawn"));
}

// Return the text of `cell` as a quoted CSV field. To prevent formula injection, text that starts with
// =, +, - or @ gets a leading apostrophe, unless it is a plain number.
function formatCsvCell(cell) {
  const text = cell.textContent.trim().replace(/\s+/g, " ");
  const isFormula = /^[=+\-@]/.test(text) && !/^[+-]?[\d.]+$/.test(text);
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

// Each exporter returns the title and the file content of a card.
const exporters = {
  async svg(card) {
    const figure = buildFigure(card.querySelector(".chart"), EXPORT_COLOURS);
    const { width, height } = figure.layout;
    const image = await Plotly.toImage(figure, { format: "svg", width, height, imageDataOnly: true });
    return [card.querySelector(".chart").ariaLabel, image];
  },
  csv(card) {
    const lines = [...card.querySelectorAll("tr")].map((row) => [...row.cells].map(formatCsvCell).join(","));
    return [card.ariaLabel, `\ufeff${lines.join("\r\n")}\r\n`];
  },
};

document.addEventListener("click", async ({ target }) => {
  const format = target.dataset?.save;
  if (!format) return;
  const [title, content] = await exporters[format](target.closest(".card"));
  const download = `${title.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-")}.${format}`;
  const href = URL.createObjectURL(new Blob([content], { type: format === "svg" ? "image/svg+xml" : "text/csv" }));
  Object.assign(document.createElement("a"), { href, download }).click();
});

// Draw the pending charts in document order, yielding to the event loop so that the page stays responsive.
async function drawCharts() {
  for (const element of document.querySelectorAll(".chart:not(.drawn)")) {
    if (element.isConnected && !element.matches(".drawn")) await drawChart(element);
    await new Promise((resolve) => setTimeout(resolve));
  }
}

function redrawCharts() {
  document.querySelectorAll(".chart").forEach((element) => element.classList.remove("drawn"));
  drawCharts();
}

let lastDrawnWidth = innerWidth;
addEventListener("resize", () => {
  if (lastDrawnWidth !== innerWidth) redrawCharts();
  lastDrawnWidth = innerWidth;
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redrawCharts);
drawCharts();
