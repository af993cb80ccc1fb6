const CHECK_AFTER_MS = 400;
const BOXES = ["schema", "instruction", "text", "model", "max_tokens", "show_schema", "stop_repetition"];
let running = null;
let checking = null;
let hasRun = false;

function currentRequest(url = IMAGE_URL) {
  const text = $("text").value;
  const words = [$("instruction").value.trim(), text].filter(Boolean).join("\n\n");
  // With the image first, another instruction finds it in the server's cache.
  const content = picture ? [{ type: "image_url", image_url: { url } }, { type: "text", text: words }] : words;
  const switches = ["show_schema", "stop_repetition"].filter((name) => $(name).checked);
  return {
    schema: $("schema").value,
    imageName: picture?.name,
    options: { ...((text.trim() || !picture) && { source: text }), field_report: true, ...Object.fromEntries(switches.map((name) => [name, true])) },
    fields: {
      ...($("model").value && { model: $("model").value }),
      messages: [{ role: "user", content }],
      temperature: 0,
      ...($("max_tokens").value && { max_tokens: Number($("max_tokens").value) }),
    },
  };
}

async function succeeded(pending) {
  const response = await pending;
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw explained(reply?.error, response.status);
}

async function jsonOf(response) {
  return response.json().catch(() => Promise.reject(new PageError(BROKEN_OFF)));
}

function post(path, { schema, options, fields }, signal) {
  const body = JSON.stringify({ ...fields, structured_outputs: { ...options, json: schema } });
  return succeeded(send("POST", path, body, signal));
}

function requireFilled(box, advice) {
  if (!$(box).value.trim()) throw new PageError(`The ${box} is empty. ${advice}`, box);
}

const requireSchema = () => requireFilled("schema", "Enter a JSON Schema for the reply.");

// The list needs the key, so it may come long after the page.
async function listModels(signal) {
  if ($("model").length) return;
  const { data } = await jsonOf(await succeeded(send("GET", "/v1/models", null, signal)));
  const chosen = JSON.parse(load("model"));
  $("model").replaceChildren(...data.map(({ id }) => new Option(id, id, false, id === chosen)));
}

// The verdict on an older schema goes at once, and a late reply about one is dropped.
async function check(delay = 0) {
  checking?.abort();
  const { signal } = (checking = new AbortController());
  $("check").replaceChildren(note("", "Checking the schema…"));
  await new Promise((resolve) => setTimeout(resolve, delay));
  const notes = await verdict(signal).catch((error) => [note("error", error.message)]);
  if (!signal.aborted) $("check").replaceChildren(...notes);
}

async function verdict(signal) {
  await listModels(signal);
  requireSchema();
  const { keywords, warnings } = await jsonOf(await post("/v1/grammars", { schema: $("schema").value }, signal));
  const checked = keywords.filter((each) => each.enforced_by === "check").map((each) => each.pointer);
  const summary = checked.length
    ? `The reply is shown once it has passed the final check of ${checked.join(", ")}.`
    : "The grammar enforces the whole schema.";
  return [note("", summary), ...warnings.map(({ pointer, message }) => note("warning", `#${pointer}: ${inPageWords(message)}`))];
}

async function* choicesOf(response, signal) {
  let rest = "";
  for await (const piece of textOf(response, signal)) {
    const lines = (rest + piece).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw explained(chunk.error, 500);
      yield* chunk.choices;
    }
  }
}

async function run() {
  if (running) return;
  setRunning(new AbortController());
  hasRun = true;
  for (const id of ["reply", "outcome", "fields", "marked"]) $(id).replaceChildren();
  $("values").hidden = $("quotes").hidden = $("stale").hidden = true;
  showFault(null);
  revealResults();
  const { signal } = running;
  try {
    await listModels(signal);
    await generate(signal);
  } catch (error) {
    $("outcome").append(signal.aborted ? note("", "Stopped.") : note("error", error.message));
    if (!signal.aborted) showFault(error.box);
    // The server may have been restarted with other models.
    if (error.box === "model") $("model").replaceChildren();
  }
  // A check that failed because the server was down may succeed now.
  if (!$("model").length || $("check").querySelector(".error")) check();
  setRunning(null);
  if (!$("stale").hidden) withdrawFault();
}

async function generate(signal) {
  const request = currentRequest(await picture?.url);
  const started = performance.now();
  requireSchema();
  if (!picture) requireFilled("text", "Enter the text that the model should read.");
  if (!$("max_tokens").validity.valid) throw new PageError(BAD_BUDGET, "max_tokens");
  const streamed = { ...request, fields: { ...request.fields, stream: true } };
  let last = null;
  for await (const choice of choicesOf(await post("/v1/chat/completions", streamed, signal), signal)) {
    if (choice.delta.content) $("reply").append(choice.delta.content);
    if (choice.finish_reason) last = choice;
  }
  if (!last) throw new PageError(BROKEN_OFF);
  const seconds = ((performance.now() - started) / 1000).toFixed(1);
  const isWhole = last.closed_early || last.finish_reason !== "length";
  if (!isWhole) $("outcome").append(note("warning", "The reply was cut off. Raise the budget."));
  else if (last.closed_early) $("outcome").append(note("warning", "The budget ran out, so the reply was closed."));
  else $("outcome").append(note("", `Done in ${seconds} s.`));
  if (isWhole) showValues($("reply").textContent, last);
  showQuotes(request.options.source ?? "", last.fields ?? []);
}

// A button that is really disabled would lose the keyboard's focus.
function setRunning(controller) {
  running = controller;
  $("run").ariaDisabled = String(Boolean(running));
  $("stop").ariaDisabled = String(!running);
  $("status").textContent = running ? "Running…" : "";
}

function revealResults() {
  $("results").classList.add("used");
  const { top } = $("results").getBoundingClientRect();
  if (top < 0 || top > innerHeight / 3) $("results").scrollIntoView();
}

function showFault(box) {
  for (const id of ["key", "image", ...BOXES]) $(id).ariaInvalid = id === box ? "true" : null;
}

// A complaint about a box may no longer hold after an edit.
function withdrawFault() {
  if (document.querySelector("[aria-invalid]")) $("outcome").replaceChildren();
  showFault(null);
}

function onEdit({ target }) {
  if (target.id === "schema" || target.id === "key") check(CHECK_AFTER_MS);
  $("stale").hidden = !hasRun;
  withdrawFault();
  $("snippet").hidden = true;
  $("copied").textContent = "";
}

const fieldName = (pointer) => pointer || "(the reply)";

function likeliest(options) {
  const ranked = Object.entries(options).sort(([, first], [, second]) => second - first);
  return ranked.slice(0, 3).map(([member, share]) => `${member} ${Math.round(100 * share)}%`).join(", ");
}

function showValues(text, { fields = [], closed_fields: closed = [] }) {
  // Numbers keep their own digits, where the browser can.
  const parsed = JSON.parse(text, (_, value, read) => (typeof value === "number" && read ? JSON.rawJSON(read.source) : value));
  for (const { pointer, confidence, overruled, options } of fields) {
    const steps = pointer.split("/").slice(1).map((step) => step.replaceAll("~1", "/").replaceAll("~0", "~"));
    const value = element("td", {}, JSON.stringify(steps.reduce((inner, step) => inner?.[step], parsed)));
    if (closed.includes(pointer)) value.append(" ", element("small", { className: "warning" }, "cut or filled in"));
    else if (overruled) value.append(" ", element("small", { className: "warning" }, "the model wanted something else"));
    if (options) value.append(element("br", {}), element("small", {}, likeliest(options)));
    const meter = element("meter", { value: confidence ?? 0, low: 0.5, high: 0.8, optimum: 1 });
    const rating = confidence === null ? ["unknown"] : [meter, ` ${Math.round(100 * confidence)}%`];
    const name = element("td", {}, element("code", {}, fieldName(pointer)));
    $("fields").append(element("tr", {}, name, value, element("td", { className: "rating" }, ...rating)));
  }
  $("values").hidden = !fields.length;
}

function showQuotes(source, fields) {
  // A span counts code points, and spans may overlap.
  const characters = Array.from(source);
  const quotes = fields.filter((field) => field.span);
  const cuts = [...new Set([0, characters.length, ...quotes.flatMap((field) => field.span)])].sort((a, b) => a - b);
  cuts.slice(1).forEach((end, at) => {
    const text = characters.slice(cuts[at], end).join("");
    const owners = quotes.filter(({ span }) => span[0] < end && end <= span[1]);
    const labels = owners.map(({ pointer }) => element("small", { className: "owner" }, fieldName(pointer)));
    $("marked").append(owners.length ? element("mark", {}, text) : text, ...labels);
  });
  $("quotes").hidden = !quotes.length;
  // In a long text, the first quote may lie far down.
  if (quotes.length) $("marked").scrollTop = $("marked").querySelector("mark").offsetTop - $("marked").clientHeight / 3;
}

async function copy(write) {
  $("snippet").textContent = write(currentRequest(), Boolean($("key").value));
  $("snippet").hidden = false;
  // A page that isn't on HTTPS or localhost has no clipboard.
  const copied = await navigator.clipboard?.writeText($("snippet").textContent).then(() => true, () => false);
  $("copied").textContent = copied ? "Copied." : "This browser didn't allow copying. The code is selected, so copy it yourself.";
  if (!copied) getSelection().selectAllChildren($("snippet"));
}

for (const id of BOXES) remembered($(id));
document.addEventListener("input", onEdit);
document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey) || event.target.href) return;
  event.preventDefault();
  if (!event.repeat) run();
});
$("run").addEventListener("click", singleClick(run));
$("stop").addEventListener("click", () => running?.abort());
$("curl").addEventListener("click", () => copy(asCurl));
$("python").addEventListener("click", () => copy(asPython));
check();
