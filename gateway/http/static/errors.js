// The API's errors name a request's fields. The playground's name its boxes.

const BAD_BUDGET = "The budget must be a whole number of tokens, from 1 to the length of the model's context.";

// Only the server's own phrases are replaced, since a message may also quote the schema.
const inPageWords = (message) =>
  message
    .replace(/^structured_outputs\.json/, "The schema")
    .replace(/ \(char \d+\)\.$/, ".")
    .replace(/until `max_tokens`\./, "until the budget runs out.")
    .replace(/^The greedy reply/, "The reply")
    .replace(/A greedy request isn't retried.*$/, "Loosen the schema, or say in the instruction what it needs.")
    .replace(/^show_schema /, "“Show the model the whole schema” ")
    .replace(/\bstop_repetition(?= needs|\.$)/, "“End loops”")
    .replace(/, or use \/v1\/completions\.$/, ".");

// `error` is the API's error object. A proxy in front of the server may send none.
function explained(error, status) {
  const { message, param, code } = error ?? {};
  if (status === 401) return keyError();
  if (status === 413 && picture) return new PageError("The image is more than this server takes at once. Choose a smaller file.", "image");
  if (status === 413) return new PageError("The text and the schema are more than this server takes at once. Shorten them.", "text");
  if (typeof message !== "string") return new PageError(`The server, or a proxy in front of it, failed with status ${status}. Try again.`);
  if (code === "context_length_exceeded") return overflow(message, param);
  if (code === "nothing_to_quote") {
    const named = message.replace(/^The source/, "The text").replaceAll("#/properties/", "/").replaceAll("/properties/", "/");
    return new PageError(named, "text");
  }
  if (code === "source_required") return new PageError("x-quote can't quote from an image. Enter a text to quote from, or remove x-quote from the schema.", "schema");
  if (picture && param === "messages[0].content[0]") {
    return new PageError(message.replace(` in ${param}`, "").replace("Send text only.", "Remove the image."), "image");
  }
  if (param === "structured_outputs.source") return new PageError("The text is too long to quote from. Shorten it.", "text");
  if (param === "max_tokens") return new PageError(BAD_BUDGET, "max_tokens");
  const boxes = {
    model: "model",
    "structured_outputs.json": "schema",
    "structured_outputs.show_schema": "show_schema",
    "structured_outputs.stop_repetition": "stop_repetition",
  };
  return new PageError(inPageWords(message), boxes[param]);
}

function overflow(message, param) {
  // A sidecar's upstream has its own wording, from which no numbers are taken.
  const [, context, prompt] = message.match(/length is (\d+) tokens, reply included, but the prompt has (\d+)(?:\.| and)/) ?? [];
  if (picture && param !== "max_tokens") return new PageError("The image and the text are too long for this model. Choose a smaller image, or shorten the text.", "image");
  if (!context) return new PageError("The text is too long for this model. Shorten it, or lower the budget.", "text");
  const sizes = `With the instruction, the text takes ${prompt} of the model's ${context} tokens.`;
  if (param !== "max_tokens" || context - prompt < 1) return new PageError(`The text is too long for this model. ${sizes} Shorten it.`, "text");
  return new PageError(`The budget doesn't fit. ${sizes} Lower the budget to ${context - prompt}, or shorten the text.`, "max_tokens");
}
