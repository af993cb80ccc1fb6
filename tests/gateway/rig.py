"""The gateway with no model and no compiler behind it: replies come from a script."""

import asyncio
import json
from functools import cache

import httpx
import jsonschema

from endstop.assembly import make_pipeline, open_model
from endstop.config.settings import ServeSettings
from endstop.contract.constraint import Plan
from endstop.contract.events import Accepted, Delta, Finished, Health, Logprob, PromptScores
from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.http.app import create_app
from endstop.gateway.metrics.aggregator import Aggregator
from endstop.gateway.metrics.families import Metrics
from endstop.gateway.options import GatewayOptions
from endstop.gateway.prepare.chat.chat_template import ChatTemplate
from endstop.gateway.prepare.models import ServedModels
from endstop.gateway.prepare.token_encoder import TokenEncoder
from endstop.gateway.prepare.tokenizer import AsyncTokenizer
from endstop.gateway.protocol.callers import caller
from endstop.gateway.tasks.task import fingerprints
from endstop.grammar_cache.cache import Prepared, Violation
from endstop.grammar_cache.decode.token_bytes import read_vocabulary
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


@cache
def _opened(model, is_blind, mode):
    return open_model(ServeSettings(model=model, language_model_only=is_blind, tokenizer_mode=mode))


def byte_tokens(text):
    return tuple(3 + byte for byte in text.encode())


def query_scores(request):
    """A made-up logprob for each option, which depends on every token before it and in it."""
    pairs = ((query.suffix, option) for query in request.queries for option in query.options)
    return tuple(-(hash(request.prompt + suffix + option) % 1000) / 200 for suffix, option in pairs)


class ScriptedSource:
    """Draws `say(request, choice)` a character at a time. An exception in its place is raised.

    What comes before a "</think>" is reasoning.
    """

    def __init__(self, say, ending):
        self.say, self.ending = say, ending
        self.requests = []
        self.running = 0
        self.refusal = lambda request: None
        self.before_accept = self.before_text = None
        self.state = Health(alive=True, ready=True)

    async def generate(self, request):
        self.requests.append(request)
        if refusal := self.refusal(request):
            raise refusal
        self.running += 1
        try:
            if self.before_accept:
                await self.before_accept.wait()
            yield Accepted()
            if self.before_text:
                await self.before_text.wait()
            if request.score_prompt:
                yield PromptScores(self._scores(request, request.prompt[1:]))
            for choice in request.choices:
                text = self.say(request, choice) if request.max_tokens else ""
                if isinstance(text, Exception):
                    raise text
                thought, _, text = text.rpartition("</think>")
                if thought:
                    yield Delta(choice, thought, reasoning=True)
                for piece in text if request.stream or not text else [text]:
                    tokens = byte_tokens(piece)
                    yield Delta(choice, piece, tokens, self._scores(request, tokens))
                    await asyncio.sleep(0)
                ending = {"reason": "stop", "completion_tokens": len(text.encode()), **self.ending}
                yield Finished(choice, options=query_scores(request), **ending)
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
        return Prepared(Plan("key", constraint, "xgrammar", "", loosened), "compiled", 0.25)

    async def check(self, schema, text):
        try:
            jsonschema.validate(json.loads(text), json.loads(schema.text))
        except ValueError as error:
            return Violation("json", "", str(error))
        except jsonschema.ValidationError as error:
            return Violation(error.validator, "", error.message)
        return None

    async def explain(self, constraint, examples, source):
        return {"schema": json.loads(getattr(constraint.shape, "text", "null"))}


class Rig:
    def __init__(
        self, say="{}", ending=None, tokenizer=None, chat_template=TEMPLATE, tasks=(), **options
    ):
        self.source = ScriptedSource(say if callable(say) else lambda *_: say, ending or {})
        self.grammars = ScriptedGrammars()
        defaults = {"model_names": ("tiny", "org/alias"), "host": ""}
        options = GatewayOptions(**{"max_model_len": CONTEXT} | defaults | options)
        self.metrics, self.aggregator = Metrics(), Aggregator("endstop_")
        tokens = read_vocabulary(tokenizer, frozenset({EOS})) if tokenizer else vocabulary()
        tokenizer = AsyncTokenizer(tokenizer or sentencepiece_like())
        template = ChatTemplate(tokenizer, chat_template, options.tool_call_parser)
        encoder = TokenEncoder(options, tokenizer, template, tokens)
        models = ServedModels(options, fingerprints(dict(tasks)))
        pipeline = Pipeline(options, models, encoder, self.source, self.grammars, dict(tasks))
        self.pipeline = pipeline
        self.app = create_app(pipeline, self.source.health, self.metrics, self._scrape)

    @classmethod
    def serving(cls, folder, say="{}", context=4096, **flags):
        """A rig with a checkpoint's own tokenizer, chat template and image processor."""
        rig, settings = cls(say), ServeSettings(model=str(folder), **flags)
        model = _opened(str(folder), settings.worker.language_model_only, settings.tokenizer_mode)
        rig.pipeline = make_pipeline(settings, model, context, rig.source, rig.grammars, False)
        rig.app = create_app(rig.pipeline, rig.source.health, rig.metrics, rig._scrape)
        return rig

    async def _scrape(self):
        self.aggregator.report_gateway("rig", self.metrics.snapshot())
        return self.aggregator.render(caller.get())

    def send(self, method, path, **arguments):
        async def call():
            transport = httpx.ASGITransport(self.app)
            async with httpx.AsyncClient(
                transport=transport, base_url="http://localhost"
            ) as client:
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


class Call:
    """A request made straight on ASGI, by a client that can stall or disconnect.

    With `fields` None the body never comes. After `reads` messages it stops reading.
    """

    def __init__(self, rig, fields, method="POST", path=TEXT, reads=None):
        self.received = bytearray()
        self._messages, self._reads = [], reads
        self._incoming = asyncio.Queue()
        if fields is not None:
            self._incoming.put_nowait({"type": "http.request", "body": json.dumps(fields).encode()})
        scope = {"type": "http", "method": method, "path": path, "headers": [], "query_string": b""}
        self._task = asyncio.create_task(rig.app(scope, self._incoming.get, self._receive))

    async def status(self):
        await asyncio.wait_for(self._task, 30)
        return self._messages[0]["status"] if self._messages else None

    async def leave(self):
        self._incoming.put_nowait({"type": "http.disconnect"})
        await self.status()

    async def _receive(self, message):
        if len(self._messages) == self._reads:
            await asyncio.Future()
        self._messages.append(message)
        self.received += message.get("body", b"")


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)
