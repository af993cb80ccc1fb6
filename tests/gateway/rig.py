"""The gateway with no model and no compiler behind it: replies come from a script."""

import asyncio
import json
from functools import cache

import httpx
import jsonschema

from contract.constraint import JsonSchema, Plan
from contract.events import Accepted, Delta, Finished, Health, Logprob, PromptScores
from gateway.app import create_app
from gateway.options import GatewayOptions
from grammar_cache.cache import Prepared, Violation
from grammar_cache.token_bytes import read_vocabulary
from tests.tokenizers import sentencepiece_like

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
CONTEXT = 256
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{{ mood }}{% endif %}"
)
EOS = 2


@cache
def vocabulary():
    return read_vocabulary(sentencepiece_like(), frozenset({EOS}))


def byte_tokens(text):
    return tuple(3 + byte for byte in text.encode())


class ScriptedSource:
    """Draws `say(request, choice)` a character at a time. An exception in its place is raised."""

    def __init__(self, say, ending):
        self.say, self.ending = say, ending
        self.requests = []
        self.running = 0
        self.refusal = lambda request: None
        self.gate = None
        self.state = Health(alive=True, ready=True)

    async def generate(self, request):
        self.requests.append(request)
        if refusal := self.refusal(request):
            raise refusal
        self.running += 1
        try:
            yield Accepted()
            if self.gate:
                await self.gate.wait()
            if request.score_prompt:
                yield PromptScores(self._scores(request, request.prompt[1:]))
            for choice in request.choices:
                text = self.say(request, choice) if request.max_tokens else ""
                if isinstance(text, Exception):
                    raise text
                for piece in text if request.stream or not text else [text]:
                    tokens = byte_tokens(piece)
                    yield Delta(choice, piece, tokens, self._scores(request, tokens))
                    await asyncio.sleep(0)
                ending = {"reason": "stop", "completion_tokens": len(text.encode()), **self.ending}
                yield Finished(choice, **ending)
        finally:
            self.running -= 1

    async def health(self):
        return self.state

    def _scores(self, request, tokens):
        if request.logprobs is None:
            return ()
        top = tuple((100 + rank, -0.5 - rank) for rank in range(request.logprobs))
        return tuple(Logprob(token, -3.0, top) for token in tokens)


class ScriptedGrammars:
    """Enforces nothing, says that it loosened `not`, and checks with the reference library."""

    refusal = None

    async def prepare(self, constraint):
        if self.refusal:
            raise self.refusal
        loosened = ("not",) if '"not"' in repr(constraint.shape) else ()
        return Prepared(Plan("key", constraint, "xgrammar", "", loosened), "compiled")

    async def check(self, plan, text):
        if not isinstance(plan.constraint.shape, JsonSchema):
            return None
        try:
            jsonschema.validate(json.loads(text), json.loads(plan.constraint.shape.text))
        except jsonschema.ValidationError as error:
            return Violation(error.validator, "", error.message)
        return None

    async def explain(self, constraint):
        return {"schema": json.loads(constraint.shape.text)}


class Rig:
    def __init__(self, say="{}", ending=None, **options):
        self.source = ScriptedSource(say if callable(say) else lambda *_: say, ending or {})
        self.grammars = ScriptedGrammars()
        defaults = {"model_names": ("tiny", "org/alias"), "chat_template": TEMPLATE}
        options = GatewayOptions(max_model_len=CONTEXT, **defaults | options)
        self.app = create_app(
            options, sentencepiece_like(), vocabulary(), self.source, self.grammars
        )

    def send(self, method, path, **arguments):
        async def call():
            transport = httpx.ASGITransport(self.app)
            async with httpx.AsyncClient(transport=transport, base_url="http://rig") as client:
                return await client.request(method, path, **arguments)

        return asyncio.run(call())

    def post(self, path, **fields):
        return self.send("POST", path, content=json.dumps(fields))

    def chat(self, **fields):
        return self.post(CHAT, **{"messages": HELLO} | fields)

    def complete(self, **fields):
        return self.post(TEXT, **{"prompt": "Hello"} | fields)

    def request(self, response):
        """What the worker was last asked for, by a call that must have succeeded."""
        assert response.status_code == 200, response.text
        return self.source.requests[-1]
