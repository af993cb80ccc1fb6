// A request as JSON, curl and Python. The schema is never parsed here, which would round its large
// numbers and reorder its keys. No snippet holds the key.

// A snippet reads the image from its file, whose base64 takes the place of this mark.
const IMAGE_MARK = `IMAGE${Math.random()}`;
const IMAGE_URL = `data:;base64,${IMAGE_MARK}`;

function bodyOf({ schema, options, fields }, more = {}) {
  const text = JSON.stringify({ ...fields, ...more, structured_outputs: { ...options, json: null } }, null, 2);
  return text.replace(/null(\s*}\s*})$/, (_, end) => schema.trim().replaceAll("\n", "\n    ") + end);
}

function asCurl(request, keyed) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const [before, after] = bodyOf(request).split(IMAGE_MARK);
  // An image is too long for an argument, so it goes through a pipe.
  const pipe = after ? `{\n  printf %s ${quoted(before)}\n  base64 < ${quoted(request.imageName)} | tr -d '\\n'\n  printf %s ${quoted(after)}\n} | ` : "";
  return pipe + [
    `curl ${quoted(`${ROOT}/v1/chat/completions`)}`,
    "-H 'Content-Type: application/json'",
    ...(keyed ? ['-H "Authorization: Bearer $OPENAI_API_KEY"'] : []),
    pipe ? "-d @-" : `-d ${quoted(before)}`,
  ].join(" \\\n  ");
}

function asPython({ schema, options, fields, imageName }, keyed) {
  const literal = (value) => (value === true ? "True" : JSON.stringify(value));
  const settings = Object.entries(options).map(([name, value]) => `    "${name}": ${literal(value)},\n`);
  const named = Object.entries(fields).map(([name, value]) => `    ${name}=${literal(value)},\n`);
  const imports = imageName ? "from base64 import b64encode\nfrom pathlib import Path\n\n" : "";
  const image = imageName ? `image = b64encode(Path(${literal(imageName)}).read_bytes()).decode()\n` : "";
  return `${imports}from openai import OpenAI

${image}options = {
    "json": '''${schema.trim().replace(/[\\']/g, "\\$&")}''',
${settings.join("")}}
client = OpenAI(base_url=${literal(`${ROOT}/v1`)}${keyed ? ")  # The key is in OPENAI_API_KEY." : ', api_key="unused")'}
choice = client.chat.completions.create(
${named.join("").replace(`${IMAGE_MARK}"`, '" + image')}    extra_body={"structured_outputs": options},
).choices[0]
print(choice.message.content)
print(choice.fields)
`;
}
