"""Each model family's syntax for tool calls, and its detection from a chat template."""

import hashlib
import re
import secrets
from dataclasses import dataclass, replace

from endstop.contract.arguments import ARGUMENT_STYLES, Mark, exactly
from endstop.gateway.options import ToolCallFamily
from endstop.gateway.tools.arguments import write_arguments


@dataclass(frozen=True)
class Channels:
    """The headers of a family, such as gpt-oss, that addresses plain text to a channel too."""

    answer: Mark
    preamble: str
    """The header of text that comes before a call."""
    after_preamble: str


@dataclass(frozen=True)
class Syntax:
    """A call is `opening`, the name, `middle`, the arguments and `closing`.

    Each further call goes before `closing`, as `separator`, its name, `middle` and its arguments.
    """

    name: str
    triggers: tuple[str, ...]
    """The strings that, in free text, commit the model to a call."""
    opening: Mark
    middle: Mark
    separator: Mark | None
    """None if the family's template can't hold two calls in one turn."""
    closing: Mark
    style: str = "json"
    """One of `ARGUMENT_STYLES`."""
    unmarked: bool = False
    """True if a call needs no trigger. Text is then free until a tool's name and `middle`."""
    channels: Channels | None = None
    short_ids: bool = False
    """True if the family's template accepts only call ids of nine letters or digits."""
    follows_text: bool = True
    """False if the family's template can't hold text and a call in one turn."""

    def new_id(self) -> str:
        return self.shown_id(f"call_{secrets.token_hex(12)}")

    def shown_id(self, given: str) -> str:
        """Convert a call's id to a form that the template accepts."""
        if self.short_ids and not re.fullmatch("[A-Za-z0-9]{9}", given):
            return hashlib.sha256(given.encode()).hexdigest()[:9]
        return given

    def write(self, calls: list[tuple[str, str]]) -> str:
        """Write calls, each given as its name and its arguments in JSON."""
        opening, closing, style = self.opening.text, self.closing.text, ARGUMENT_STYLES[self.style]
        separator = self.separator.text if self.separator else f"{closing}\n{opening}"
        written = (name + self.middle.text + write_arguments(style, text) for name, text in calls)
        return opening + separator.join(written) + closing

    @property
    def sample(self) -> str:
        """A text that contains every marker of this syntax."""
        calls = self.write([("f", '{"a": "b"}')] * 2)
        return " ".join((calls, *self.triggers, self.channels.answer.text if self.channels else ""))


def _with_optional(before: str, text: str, after: str = "") -> Mark:
    """`before` and `after` are regexes for what a model may add."""
    return Mark(text, f"(?:{before})?{re.escape(text)}(?:{after})?".replace("(?:)?", ""))


_GAP = r"(?: |\n[ \t]{0,8})?"
_NAMED = rf'\{{{_GAP}"name": ?"'
_ARGUMENTS = '", "arguments": '
_MISTRAL_ID = "[A-Za-z0-9]{9}"
_LISTED_ID = f'(?:, "id": "{_MISTRAL_ID}")?'


def _json_list(name: str, triggers: tuple[str, ...], end: str) -> Syntax:
    """Build the syntax of a family that writes a JSON list of calls after a trigger."""
    any_trigger = "|".join(re.escape(trigger.removesuffix("[")) for trigger in triggers)
    return Syntax(
        name,
        triggers,
        Mark(f'{triggers[0]}[{{"name": "', rf"(?:{any_trigger})\[{_GAP}{_NAMED}"),
        Mark(_ARGUMENTS, f'",{_GAP}"arguments": ?'),
        Mark('}, {"name": "', rf"{_GAP}\}},{_GAP}{_NAMED}"),
        Mark(f"}}]{end}", rf"{_GAP}\}}{_GAP}\]" + f"(?:{re.escape(end)})?" * bool(end)),
    )


HERMES = Syntax(
    "hermes",
    ("<tool_call>",),
    exactly('<tool_call>\n{"name": "'),
    exactly(_ARGUMENTS),
    exactly('}\n</tool_call>\n<tool_call>\n{"name": "'),
    exactly("}\n</tool_call>"),
)
LLAMA = Syntax(
    "llama3_json",
    ("<|python_tag|>",),
    Mark(
        '{"name": "',
        rf'(?:<\|python_tag\|>)?\{{{_GAP}(?:"type": ?"function",{_GAP}'
        rf'(?:"function": ?\{{{_GAP})?)?"(?:name|function)": ?"',
    ),
    Mark('", "parameters": ', f'",{_GAP}"(?:parameters|arguments)": ?'),
    None,
    Mark("}", rf"(?:{_GAP}\}}){{1,2}}"),
    unmarked=True,
)
MISTRAL_LIST = Syntax(
    "mistral",
    ("[TOOL_CALLS]",),
    Mark('[TOOL_CALLS] [{"name": "', r'\[TOOL_CALLS\] ?\[\{"name": "'),
    exactly(_ARGUMENTS),
    _with_optional(_LISTED_ID, '}, {"name": "'),
    _with_optional(_LISTED_ID, "}]"),
    short_ids=True,
)
MISTRAL_ARGS = Syntax(
    "mistral",
    ("[TOOL_CALLS]",),
    exactly("[TOOL_CALLS]"),
    _with_optional(rf"\[CALL_ID\]{_MISTRAL_ID}", "[ARGS]"),
    exactly("[TOOL_CALLS]"),
    exactly(""),
    short_ids=True,
)
QWEN_XML = Syntax(
    "qwen3_coder",
    ("<tool_call>",),
    _with_optional(r"\n", "<tool_call>\n<function="),
    exactly(">\n"),
    exactly("\n</tool_call>\n<tool_call>\n<function="),
    _with_optional("", "\n</tool_call>", r"\n"),
    style="qwen_xml",
)
GLM45 = Syntax(
    "glm45",
    ("<tool_call>",),
    _with_optional(r"\n", "<tool_call>"),
    Mark("\n", r"\n?"),
    Mark("\n<tool_call>", r"\n?<tool_call>"),
    Mark("", r"\n?"),
    style="glm45",
)
GLM47 = replace(
    GLM45,
    name="glm47",
    middle=Mark("", r"\n?"),
    separator=Mark("<tool_call>", r"\n?<tool_call>"),
    style="glm47",
)
GEMMA = Syntax(
    "gemma4",
    ("<|tool_call>",),
    exactly("<|tool_call>call:"),
    exactly(""),
    exactly("<tool_call|><|tool_call>call:"),
    _with_optional("", "<tool_call|>", r"<\|tool_response>"),
    style="gemma",
)
_AS_JSON = r"(?: ?<\|constrain\|> ?json| json)?<\|message\|>"
HARMONY = Syntax(
    "openai",
    ("<|channel|>", "<|start|>", "<|end|>"),
    Mark("<|channel|>commentary to=functions.", r"(?:<\|channel\|>commentary)? to=functions\."),
    Mark(" <|constrain|>json<|message|>", rf"(?:<\|channel\|>commentary)?{_AS_JSON}"),
    None,
    Mark("", r"(?:<\|call\|>)?"),
    channels=Channels(
        Mark("<|channel|>final<|message|>", rf"<\|channel\|>final{_AS_JSON}"),
        "<|channel|>commentary<|message|>",
        "<|end|><|start|>assistant",
    ),
)
# DeepSeek's marks have full-width bars.
_BEGIN_ALL, _BEGIN, _SEP, _END, _END_ALL = (
    f"<\uff5ctool▁{word}\uff5c>"
    for word in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
DEEPSEEK_V3 = Syntax(
    "deepseek_v3",
    (_BEGIN_ALL,),
    exactly(f"{_BEGIN_ALL}{_BEGIN}function{_SEP}"),
    exactly("\n```json\n"),
    exactly(f"\n```{_END}\n{_BEGIN}function{_SEP}"),
    exactly(f"\n```{_END}{_END_ALL}"),
)
DEEPSEEK_V31 = Syntax(
    "deepseek_v31",
    (_BEGIN_ALL,),
    exactly(_BEGIN_ALL + _BEGIN),
    exactly(_SEP),
    exactly(_END + _BEGIN),
    exactly(_END + _END_ALL),
)
PHI = _json_list("phi4_mini_json", ("<|tool_call|>", "functools["), "<|/tool_call|>")
GRANITE = _json_list("granite", ("<|tool_call|>", "<tool_call>"), "")
NEMOTRON = _json_list("nemotron_json", ("<TOOLCALL>",), "</TOOLCALL>")

# A template has the first syntax whose strings all appear in its source.
_SIGNS: list[tuple[tuple[str, ...], Syntax]] = [
    (("[TOOL_CALLS]", "[ARGS]"), MISTRAL_ARGS),
    (("[TOOL_CALLS]",), MISTRAL_LIST),
    (("<|channel|>", "functions."), HARMONY),
    (("<|tool_call>", '<|"|>'), GEMMA),
    (("<tool_call>", "<function="), QWEN_XML),
    (("<tool_call>", "</arg_key><arg_value>"), GLM47),
    (("<tool_call>", "<arg_key>"), GLM45),
    (("<|start_of_role|>", "<|tool_call|>"), GRANITE),
    (("<tool_call>",), HERMES),
    (("<TOOLCALL>",), NEMOTRON),
    ((_SEP, "```json"), DEEPSEEK_V3),
    ((_SEP,), DEEPSEEK_V31),
    (("<|tool|>", "<|/tool|>"), PHI),
    (("functools[",), PHI),
    (("ipython", "<|start_header_id|>"), LLAMA),
]


def syntax_in(template: str) -> Syntax | None:
    return next((syntax for signs, syntax in _SIGNS if all(s in template for s in signs)), None)


def syntax_of(family: ToolCallFamily, template: str = "") -> Syntax:
    """Look a syntax up by --tool-call-parser. The template chooses among a family's versions."""
    found = syntax_in(template)
    named = [syntax for _, syntax in _SIGNS if syntax.name == family]
    relatives = {"glm45": GLM47, "glm47": GLM45, "deepseek_v3": DEEPSEEK_V31, "granite": HERMES}
    return found if found and found in (*named, relatives.get(family)) else named[-1]
