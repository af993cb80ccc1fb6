// A request as JSON, curl and Python. The schema is never parsed here, which would round its large
// numbers and reorder its keys. No snippet holds the key.

function bodyOf({ schema, options, fields }, more = {}) {
  const text = JSON.stringify({ ...fields, ...more, structured_outputs: { ...options, json: null } }, null, 2);
  return text.replace(/null(\s*}\s*})$/, (_, end) => schema.trim().replaceAll("\n", "\n    ") + end);
}

function asCurl(request, keyed) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${quoted(`${ROOT}/v1/chat/completions`)}`,
    "-H 'Content-Type: application/json'",
    ...(keyed ? ['-H "Authorization: Bearer $OPENAI_API_KEY"'] : []),
    `-d ${quoted(bodyOf(request))}`,
  ].join(" \\\n  ");
}

function asPython({ schema, options, fields }, keyed) {
  const literal = (value) => (value === true ? "True" : JSON.stringify(value));
  const settings = Object.entries(options).map(([name, value]) => `    "${name}": ${literal(value)},\n`);
  const named = Object.entries(fields).map(([name, value]) => `    ${name}=${literal(value)},\n`);
  return `from openai import OpenAI

options = {
    "json": '''${schema.trim().replace(/[\\']/g, "\\$&")}''',
${settings.join("")}}
client = OpenAI(base_url=${literal(`${ROOT}/v1`)}${keyed ? ")  # The key is in OPENAI_API_KEY." : ', api_key="unused")'}
choice = client.chat.completions.create(
${named.join("")}    extra_body={"structured_outputs": options},
).choices[0]
print(choice.message.content)
print(choice.fields)
`;
}
