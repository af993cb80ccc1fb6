// The OpenAPI document as a page, with a way to try each route.

const EXAMPLES = {
  "/v1/chat/completions": { messages: [{ role: "user", content: "Name a colour." }], max_tokens: 32 },
  "/v1/completions": { prompt: "The sky is", max_tokens: 16 },
  "/v1/responses": { input: "Name a colour.", max_output_tokens: 32 },
  "/v1/responses/input_tokens": { input: "Name a colour." },
  "/v1/messages": { messages: [{ role: "user", content: "Name a colour." }], max_tokens: 32 },
  "/v1/messages/count_tokens": { messages: [{ role: "user", content: "Name a colour." }] },
  "/v1/grammars": { structured_outputs: { json: { type: "boolean" } } },
  "/tokenize": { prompt: "The sky is" },
  "/detokenize": { tokens: [100, 101] },
};
const api = await send("GET", "/openapi.json")
  .then((response) => response.ok && response.json())
  .catch(() => null);
const nameOf = (reference) => reference.split("/").pop();

// A type in a few words. `named` collects the named types that it mentions.
function typeOf(schema, named) {
  if (schema.$ref) {
    named.add(nameOf(schema.$ref));
    return nameOf(schema.$ref);
  }
  const members = schema.anyOf ?? schema.oneOf;
  if (members) return [...new Set(members.map((each) => typeOf(each, named)))].join(" | ");
  if (schema.enum || "const" in schema) return (schema.enum ?? [schema.const]).map((each) => JSON.stringify(each)).join(" | ");
  return schema.items ? `[${typeOf(schema.items, named)}]` : (schema.type ?? "any");
}

// A description has its code between backticks.
const prose = (text = "") => text.split("`").map((part, at) => (at % 2 ? element("code", {}, part) : part));

function table(schema) {
  const { properties = {}, required = [] } = schema.$ref ? api.components.schemas[nameOf(schema.$ref)] : schema;
  const rows = Object.entries(properties).map(([name, field]) => {
    const named = new Set();
    const type = typeOf(field, named);
    const standard = field.default == null || field.$ref ? "" : ` Default: ${JSON.stringify(field.default)}.`;
    const notes = [required.includes(name) ? element("b", {}, "Required. ") : "", ...prose(field.description), standard];
    const inner = [...named].map((each) => folded([element("code", {}, each)], () => [table({ $ref: each })]));
    const cells = [[element("code", {}, name)], [element("small", {}, type)], [...notes, ...inner]];
    return element("tr", {}, ...cells.map((cell) => element("td", {}, ...cell)));
  });
  if (!rows.length) return element("p", {}, typeOf(schema.$ref ? { type: "object" } : schema, new Set()));
  return element("div", { className: "table" }, element("table", {}, ...rows));
}

function folded(title, content) {
  const details = element("details", {}, element("summary", {}, ...title));
  details.addEventListener("toggle", () => details.append(...content()), { once: true });
  return details;
}

function trial(method, path, hasBody) {
  const box = (tag, ariaLabel, properties) =>
    remembered(element(tag, { ariaLabel, autocomplete: "off", autocapitalize: "off", spellcheck: false, ...properties }), `${method} ${path} ${ariaLabel}`);
  const example = JSON.stringify(EXAMPLES[path] ?? {}, null, 2);
  const address = box("input", "Path", { className: "wide", value: path, hidden: !path.includes("{") });
  const body = box("textarea", "Body", { rows: example.split("\n").length, value: example, hidden: !hasBody });
  const output = element("div", {});
  let sending = null;
  async function sendAgain() {
    sending?.abort();
    const { signal } = (sending = new AbortController());
    // Each request has elements of its own, so one that was replaced can only write out of sight.
    const status = element("p", { className: "note", role: "status" }, "Sending…");
    const result = element("pre", {});
    output.replaceChildren(status, result);
    output.scrollIntoView({ block: "nearest" });
    try {
      const response = await send(method, address.value.replace(/^\/?/, "/"), hasBody ? body.value : null, signal);
      const refusal = response.status === 401 && keyError();
      result.append(`${response.status}\n`);
      for await (const piece of textOf(response, signal)) result.append(piece);
      if (refusal) throw refusal;
      status.textContent = response.ok ? "Done." : "The request failed.";
    } catch (error) {
      status.textContent = error.message;
      status.classList.add("error");
    }
  }
  const button = element("button", { className: "main", onclick: singleClick(sendAgain) }, "Send");
  return [address, body, element("p", {}, button), output];
}

function route(method, path, { summary, requestBody, responses }) {
  const section = (title, { content }) => [element("h2", {}, title), table(Object.values(content)[0].schema)];
  const details = folded([element("code", {}, `${method} ${path}`), " ", element("small", {}, summary)], () => [
    element("h2", {}, "Try it"),
    ...trial(method, path, Boolean(requestBody)),
    ...(requestBody ? section("Request", requestBody) : []),
    ...section("Reply", responses[200]),
  ]);
  const name = `${method} ${path}`;
  details.open = Boolean(load(name));
  details.addEventListener("toggle", () => (details.open ? save(name, "open") : remove(name)));
  return details;
}

if (api) {
  $("routes").append(element("p", {}, `Version ${api.info.version}. `, ...prose(api.info.description)));
  for (const [path, operations] of Object.entries(api.paths)) {
    for (const [verb, operation] of Object.entries(operations)) $("routes").append(route(verb.toUpperCase(), path, operation));
  }
} else {
  $("routes").append(note("error", "The list of routes didn't load. Check that the server is running, and reload the page."));
}
