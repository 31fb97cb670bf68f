"""The child process that renders chat templates, in the Jinja environment that `transformers` gives them.

It runs as a script and imports nothing from Sketchax. Each line of its input is a JSON request, with `cpu_seconds`
and either a `source` to compile or the `variables` to render it with. Each line of its output is a JSON reply, with
`text`, `error` or `limit`. SIGPROF ends it when a request exceeds `cpu_seconds`, even inside a C function.
"""

import contextlib
import datetime
import functools
import json
import resource
import signal
import sys
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import jinja2.utils

MAX_MEMORY_BYTES = 2**29
# The delimiters of a `{% generation %}` block's output. Unicode reserves noncharacters for a program's internal use.
GENERATION_START = "\ufdd0start\ufdd1"
GENERATION_END = "\ufdd0end\ufdd1"


class _Generation(jinja2.ext.Extension):
    """The tag with which a template says what the assistant writes."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_enclose_output"), [], [], body)

    def _enclose_output(self, caller: Callable[[], str]) -> str:
        return f"{GENERATION_START}{caller()}{GENERATION_END}"


class _Namespace(jinja2.utils.Namespace):
    """Jinja's namespace would let a template define the special methods that Python looks up."""

    def __init__(self, /, *pairs: Any, **keys: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **keys).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise jinja2.exceptions.SecurityError(f"{name} may not be set")
        super().__setitem__(name, value)


class _DictFactory:
    """`dict`, without the type's other attributes."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **keys: Any) -> dict[Any, Any]:
        return dict(*pairs, **keys)


def _raise_exception(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _dump_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(maxsize=16)
def _compile_template(source: str, date: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _dump_json
    environment.globals["dict"] = _DictFactory()
    environment.globals["namespace"] = _Namespace
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = datetime.date.fromisoformat(date).strftime
    return environment.from_string(source)


def _render_template(template: jinja2.Template, request: dict[str, Any]) -> dict[str, str]:
    text = template.render(request["variables"])
    if len(text) > request["max_characters"]:
        return {"limit": f"{request['max_characters']:,} characters of output, with {len(text):,}"}
    return {"text": text}


def serve_requests() -> None:
    """Replies to requests until the input ends."""
    with contextlib.suppress(ValueError):  # The inherited limit may be lower.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    template = jinja2.Template("")
    for line in sys.stdin.buffer:
        try:
            request = json.loads(line)
            signal.setitimer(signal.ITIMER_PROF, request["cpu_seconds"])
            if "source" in request:
                template = _compile_template(request["source"], request["date"])
                reply = {"text": ""}
            else:
                reply = _render_template(template, request)
            serialized = json.dumps(reply)
        except MemoryError:
            serialized = json.dumps({"limit": f"{MAX_MEMORY_BYTES >> 20} MiB of memory"})
        except Exception as error:  # A template is a program, and can fail in any way.
            serialized = json.dumps({"error": f"{str(error).rstrip('.'):.200}"})
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(serialized, flush=True)


if __name__ == "__main__":
    serve_requests()
