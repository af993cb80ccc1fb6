// The OpenAPI document as a page, with a way to try each route.

const EXAMPLES = {
  "/v1/chat/completions": { messages: [{ role: "user", content: "Name a colour." }], max_tokens: 32 },
  "/v1/completions": { prompt: "The sky is", max_tokens: 16 },
  "/v1/responses": { input: "Name a colour.", max_output_tokens: 32 },
  "/v1/grammars": { structured_outputs: { json: { type: "boolean" } } },
  "/tokenize": { prompt: "The sky is" },
  "/detokenize": { tokens: [100, 101] },
};
const api = await (await send("GET", "/openapi.json")).json();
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

function table(schema) {
  const named = new Set();
  const { properties = {}, required = [] } = schema.$ref ? api.components.schemas[nameOf(schema.$ref)] : schema;
  const rows = Object.entries(properties).map(([name, field]) => {
    const standard = field.default == null || field.$ref ? "" : `Default: ${JSON.stringify(field.default)}.`;
    const notes = [required.includes(name) ? "Required." : standard, field.description ?? ""].join(" ");
    const cells = [element("code", {}, name), typeOf(field, named), notes];
    return element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
  });
  if (!rows.length) return [element("p", {}, typeOf(schema.$ref ? { type: "object" } : schema, named))];
  const inner = [...named].map((name) => folded([element("code", {}, name)], () => table({ $ref: name })));
  return [element("table", {}, ...rows), ...inner];
}

function folded(title, content) {
  const details = element("details", {}, element("summary", {}, ...title));
  details.addEventListener("toggle", () => details.append(...content()), { once: true });
  return details;
}

function trial(method, path, hasBody) {
  const address = element("input", { className: "wide", value: path, ariaLabel: "Path", hidden: !path.includes("{") });
  const example = JSON.stringify(EXAMPLES[path] ?? {}, null, 2);
  const body = element("textarea", { rows: example.split("\n").length, value: example, ariaLabel: "Body", hidden: !hasBody });
  const result = element("pre", { hidden: true });
  async function onclick() {
    result.hidden = false;
    try {
      const response = await send(method, address.value.replace(/^\/?/, "/"), hasBody ? body.value : null);
      result.textContent = `${response.status}\n`;
      for await (const piece of textOf(response)) result.append(piece);
    } catch (error) {
      result.textContent = error.message;
    }
  }
  return [address, body, element("p", {}, element("button", { className: "main", onclick }, "Send")), result];
}

$("routes").append(element("p", {}, `Version ${api.info.version}. ${api.info.description}`));
for (const [path, operations] of Object.entries(api.paths)) {
  for (const [verb, { summary, requestBody, responses }] of Object.entries(operations)) {
    const method = verb.toUpperCase();
    const section = (title, { content }) => [element("h2", {}, title), ...table(Object.values(content)[0].schema)];
    const content = () => [
      element("h2", {}, "Try it"),
      ...trial(method, path, Boolean(requestBody)),
      ...(requestBody ? section("Request", requestBody) : []),
      ...section("Reply", responses[200]),
    ];
    $("routes").append(folded([element("code", {}, `${method} ${path}`), " ", element("small", {}, summary)], content));
  }
}
