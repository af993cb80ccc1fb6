"""The real gateway, grammars and decoding, with a script in place of the weights."""

import contextlib
import socket
import threading
from functools import cache

import uvicorn

from endstop.contract.events import Accepted, Health
from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.http.app import create_app
from endstop.gateway.metrics.aggregator import Aggregator
from endstop.gateway.metrics.families import Metrics
from endstop.gateway.options import GatewayOptions
from endstop.gateway.prepare.chat.chat_template import ChatTemplate
from endstop.gateway.prepare.models import ServedModels
from endstop.gateway.prepare.token_encoder import TokenEncoder
from endstop.gateway.prepare.tokenizer import AsyncTokenizer
from endstop.grammar_cache.cache import Prepared
from endstop.grammar_cache.compile.compiler import Compiler
from endstop.grammar_cache.compile.continuing import find_begun
from endstop.grammar_cache.decode.token_bytes import read_vocabulary
from endstop.grammar_cache.validate.checking import find_quotes, find_violation
from endstop.worker.decode.choice import Choice
from endstop.worker.decode.continuing import continued
from tests.gateway.rig import Rig
from tests.processes import wait_until
from tests.vocabularies import ENDS, real_template, real_tokenizer


class Masked(AssertionError):
    """The masks forbade a token of the script."""


def finished(work):
    while True:
        try:
            next(work)
        except StopIteration as done:
            return done.value


@cache
def grammars_for(vocabulary_name):
    return Grammars(real_tokenizer(vocabulary_name))


class Grammars:
    def __init__(self, tokenizer):
        eos = frozenset(tokenizer.convert_tokens_to_ids(ENDS))
        self.vocabulary = read_vocabulary(tokenizer, eos)
        self.compiler = compiler = Compiler(self.vocabulary)
        self.plan = cache(lambda constraint: compiler.plans(constraint)[0])
        self.grammar = cache(lambda plan: compiler.load(plan, compiler.compile(plan)))

    async def prepare(self, constraint):
        return Prepared(self.plan(constraint), "memory")

    async def check(self, schema, text, *options):
        return find_violation(schema.text, text, *options)

    async def find_begun(self, *arguments):
        return find_begun(self.compiler, *arguments)

    async def find_quotes(self, schema, text, source):
        return find_quotes(schema.text, text, source)


class Puppet(Rig):
    """`say` is the reply, or a function from the prompt's text to it. An end token follows it.

    `forced` has the markers that were put in although the script didn't have them, and `written`
    has the reply's tokens.
    """

    def __init__(self, template, say="", vocabulary="smol", **options):
        self.say, self.requests, self.source, self.masked = say, [], self, None
        self.tokenizer, self.grammars = real_tokenizer(vocabulary), grammars_for(vocabulary)
        self.metrics, self.aggregator = Metrics(), Aggregator("endstop_")
        defaults = {"model_names": ("tiny",), "max_model_len": 65_536, "host": ""}
        options = GatewayOptions(**defaults | options)
        tokenizer = AsyncTokenizer(self.tokenizer)
        template = ChatTemplate(tokenizer, template, options.tool_call_parser)
        self.encoder = TokenEncoder(options, tokenizer, template, self.grammars.vocabulary)
        pipeline = Pipeline(options, ServedModels(options), self.encoder, self, self.grammars)
        self.app = create_app(pipeline, self.health, self.metrics, self._scrape)

    def prompt(self):
        return self.tokenizer.decode(self.requests[-1].prompt)

    async def health(self):
        return Health(alive=True, ready=True)

    async def generate(self, request):
        self.requests.append(request)
        yield Accepted()
        text = self.say(self.prompt()) if callable(self.say) else self.say
        vocabulary, self.forced = self.grammars.vocabulary, b""
        grammar = request.plan and self.grammars.grammar(request.plan)
        grammar = grammar.bind(request.source) if grammar and request.plan.quotes else grammar
        if request.match_prefix:
            grammar = finished(continued(grammar, request, request.match_prefix))
        choice, script = Choice(request, 0, vocabulary, grammar), self._encode(text + "</s>")
        while not choice.finished:
            row = choice.row()
            if script[0] in vocabulary.special - vocabulary.eos and not row.allows(script[0]):
                # Inside a value, a special token's text is spelled out.
                script[:1] = self.grammars.compiler.tokens.speller.tokens(
                    vocabulary.tokens[script[0]]
                )
            if not row.allows(script[0]):
                self.masked = self.tokenizer.decode(script)
                raise Masked(self.masked)
            if (token := choice.accept(script[0])) == script[0]:
                script = script[1:] or script
            else:
                rest, taken = self.tokenizer.decode(script), self.tokenizer.decode([token])
                self.forced += b"" if rest.startswith(taken) else taken.encode()
                script = self._encode(rest.removeprefix(taken))
            for event in choice.record(token, None) + choice.stream_deltas():
                self.written = choice.tokens[len(request.prompt) :]
                yield event

    def _encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)


def serving(say, model="tiny", **options):
    """The base URL of a server with Qwen 3.6's template."""
    return served(Puppet(real_template("qwen3_6"), say, model_names=(model,), **options))


@contextlib.contextmanager
def served(puppet):
    server = uvicorn.Server(uvicorn.Config(puppet.app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            wait_until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            server.should_exit = True
            thread.join()
