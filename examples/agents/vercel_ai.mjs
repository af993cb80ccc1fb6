// The Vercel AI SDK, which reads OPENAI_BASE_URL and OPENAI_API_KEY.
import { openai } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const reply = streamText({
  model: openai(process.argv[2]),
  prompt: "How high is the tide at Brest?",
  tools: {
    get_tide: tool({
      description: "The height of the tide at a port.",
      inputSchema: z.object({ port: z.string() }),
      execute: async ({ port }) => `4.2 m at ${port}`,
    }),
  },
  stopWhen: stepCountIs(5),
});
console.log(await reply.text);
