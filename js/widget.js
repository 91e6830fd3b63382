// Python renders the view as HTML, with the user's text escaped. This adds what HTML cannot do
// alone: readings on the curves, a filter for the ops, and buttons.

/**
 * @typedef {object} Model
 * @property {(name: string) => any} get
 * @property {(event: string, callback: () => void) => void} on
 * @property {(event: string, callback: () => void) => void} off
 * @property {(content: object) => void} send
 */

/**
 * @param {string} tag
 * @param {object} [properties]
 * @returns {any}
 */
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

/**
 * Show the value under the pointer, or under a cursor that the arrow keys move.
 * @param {HTMLElement} figure
 */
function addReadings(figure) {
  /** @type {[x: number, step: number, value: number][]} */
  const points = JSON.parse(figure.dataset.points);
  const svg = figure.querySelector("svg");
  const reading = figure.querySelector(".cg-reading");
  const summary = reading.textContent;
  const cursor = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
  cursor.classList.add("cg-cursor");
  let index = points.length - 1;

  const show = (wanted) => {
    index = Math.max(0, Math.min(points.length - 1, wanted));
    const [x, step, value] = points[index];
    cursor.setAttribute("d", `M${x} 0V${svg.viewBox.baseVal.height}`);
    reading.textContent = `${figure.dataset.name} ${value} at good step ${step}`;
  };
  figure.tabIndex = 0;
  figure.onpointermove = ({ clientX }) => {
    const box = svg.getBoundingClientRect();
    const x = ((clientX - box.left) / box.width) * svg.viewBox.baseVal.width;
    const distances = points.map((point) => Math.abs(point[0] - x));
    show(distances.indexOf(Math.min(...distances)));
  };
  figure.onfocus = () => show(index);
  figure.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (move) {
      event.preventDefault();
      event.stopPropagation();
      show(index + move);
    }
  };
  figure.onpointerleave = figure.onblur = () => {
    cursor.removeAttribute("d");
    reading.textContent = summary;
  };
}

/** @param {HTMLElement} details */
function addFilter(details) {
  const input = element("input", { type: "search", placeholder: "Filter ops", ariaLabel: "Filter ops" });
  input.oninput = () => {
    const wanted = input.value.toLowerCase();
    for (const item of details.querySelectorAll("li")) item.hidden = !item.textContent.toLowerCase().includes(wanted);
  };
  details.querySelector("summary").after(input);
}

/** @param {HTMLElement} view */
function enhance(view) {
  if (view.dataset.enhanced) return;
  view.dataset.enhanced = "yes";
  view.querySelectorAll(".cg-chart").forEach(addReadings);
  view.querySelectorAll(".cg-ops").forEach(addFilter);
}

/**
 * While the cell runs. It has no buttons, because a busy kernel would not hear them.
 * @param {Model} model
 * @param {HTMLElement} el
 */
function renderProgress(model, el) {
  let pointer = null;
  el.onpointermove = ({ clientX, clientY }) => (pointer = { clientX, clientY });
  el.onpointerleave = () => (pointer = null);
  const draw = () => {
    const charts = () => [...el.querySelectorAll(".cg-chart")];
    const focused = charts().indexOf(document.activeElement);
    el.innerHTML = model.get("html");
    el.querySelectorAll(".cg").forEach(enhance);
    charts()[focused]?.focus({ preventScroll: true });
    if (pointer) document.elementFromPoint(pointer.clientX, pointer.clientY)?.closest(".cg-chart")?.onpointermove?.(pointer);
  };
  model.on("change:html", draw);
  draw();
  return () => model.off("change:html", draw);
}

/**
 * @param {Model} model
 * @returns {HTMLElement}
 */
function makeTools(model) {
  const status = element("output");
  const buttons = model.get("actions").map((action) => {
    const button = element("button", { type: "button", textContent: action });
    button.onclick = () => {
      if (model.get("busy")) return;
      // A busy kernel cannot answer, so this stands until it does.
      status.textContent = "Waiting for the kernel. If a cell is running, this click will do nothing.";
      model.send({ action });
    };
    return button;
  });
  const copy = element("button", { type: "button", textContent: "Copy report" });
  copy.onclick = async () => {
    try {
      await navigator.clipboard.writeText(model.get("text"));
      status.textContent = "Copied.";
    } catch {
      status.textContent = `The browser refused the clipboard. Copy it from here:\n${model.get("text")}`;
    }
  };
  const tools = element("div", { className: "cg-tools" });
  tools.append(...buttons, copy, status);
  const update = () => {
    status.textContent = model.get("status");
    // Not `disabled`, which would take the keyboard's focus away.
    for (const button of buttons) button.ariaDisabled = String(model.get("busy"));
  };
  model.on("change", update);
  model.on("comm_live_update", () => buttons.forEach((button) => button.remove())); // the kernel is gone
  update();
  return tools;
}

/**
 * Keep the tools inside their report, which is plain HTML so that a saved notebook keeps it. A saved
 * widget would reopen as an error, so the kernel is told that it may empty the widget's own output.
 * @param {Model} model
 * @param {HTMLElement} tools
 */
function keepInReport(model, tools) {
  // Polled: the report may be drawn later or off screen, and is drawn again when a replay adds to it.
  const timer = setInterval(() => {
    const report = document.querySelector(`.cg[data-key="${CSS.escape(model.get("report"))}"]`);
    if (!report || report.contains(tools)) return;
    enhance(report);
    report.querySelector("details, .cg-figures").before(tools);
    if (!tools.dataset.moved) model.send({ moved: true });
    tools.dataset.moved = "yes";
  }, 250);
  return () => clearInterval(timer);
}

export default () => {
  /** @type {HTMLElement | undefined} */
  let tools;
  return {
    /** @param {{model: Model}} context */
    initialize({ model }) {
      if (model.get("report")) return keepInReport(model, (tools = makeTools(model)));
    },
    /** @param {{model: Model, el: HTMLElement}} context */
    render({ model, el }) {
      if (!tools) return renderProgress(model, el);
      if (!tools.dataset.moved) el.append(tools);
    },
  };
};
