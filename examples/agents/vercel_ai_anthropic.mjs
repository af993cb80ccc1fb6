// The Vercel AI SDK's Anthropic provider. The arguments are the server's address and the model's name.
import { createAnthropic } from "@ai-sdk/anthropic";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const anthropic = createAnthropic({ baseURL: `${process.argv[2]}/v1`, apiKey: "unused" });

const reply = streamText({
  model: anthropic(process.argv[3]),
  prompt: "How high is the tide at Brest?",
  tools: {
    get_tide: tool({
      description: "The height of the tide at a port.",
      inputSchema: z.object({ port: z.string() }),
      execute: async ({ port }) => `4.2 m at ${port}`,
    }),
  },
  maxOutputTokens: 1024,
  temperature: 0,
  stopWhen: stepCountIs(5),
});
for (const { usage } of await reply.steps) {
  console.log(`${usage.inputTokenDetails.cacheReadTokens} of ${usage.inputTokens} prompt tokens were cached.`);
}
console.log(await reply.text);
