"""Renders an untrusted chat template with limits on time, memory and output.

Jinja's sandbox restricts what a template can access, but not what it can consume. Only a process can be stopped in
the middle of `9 ** 9 ** 9`, so templates run in one shared child process.
"""

import atexit
import contextlib
import datetime
import json
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any

from sketchax.data.chat import _jinja_worker
from sketchax.errors import RunError, UserError

_MIN_CPU_SECONDS = 0.5
_MAX_CPU_SECONDS = 5.0
_CPU_SECONDS_PER_CHARACTER = 2e-5
_MAX_FIXED_CHARACTERS = 2**18  # Output that does not come from the conversation.
_MAX_EXPANSION = 8  # Of the output over the conversation's JSON.


class TemplateRejection(UserError):
    """The template raised an error for these variables."""


class SandboxedTemplate:
    """A compiled Jinja template.

    Args:
        source: The template.
        name: What errors call it, such as "The chat template in chat.jinja".
        date: The date that `strftime_now` formats.
    """

    def __init__(self, source: str, name: str, date: datetime.date) -> None:
        self.source = source
        self.name = name
        self._compile_request = json.dumps(
            {"source": source, "date": date.isoformat(), "cpu_seconds": _MAX_CPU_SECONDS}
        )
        with _worker.lock:
            self._activate_template()

    def render(self, variables: Mapping[str, Any]) -> str:
        """Renders the template.

        Args:
            variables: Its variables, as JSON values.

        Returns:
            The output, with that of each `{% generation %}` block between two delimiters.

        Raises:
            TemplateRejection: The template raised an error.
            UserError: It exceeded a limit.
        """
        serialized = json.dumps(variables)
        cpu_seconds = min(_MIN_CPU_SECONDS + _CPU_SECONDS_PER_CHARACTER * len(serialized), _MAX_CPU_SECONDS)
        max_characters = _MAX_FIXED_CHARACTERS + len(self.source) + _MAX_EXPANSION * len(serialized)
        request = f'{{"cpu_seconds": {cpu_seconds}, "max_characters": {max_characters}, "variables": {serialized}}}'
        with _worker.lock:
            self._activate_template()
            reply = self._send_request(request, cpu_seconds)
        if "error" in reply:
            raise TemplateRejection(
                f"{self.name} rejects the conversation: {reply['error']}. Change the conversation, or set "
                "Text.chat_template to another template."
            )
        return reply["text"]

    def _activate_template(self) -> None:
        """Makes this the template that the worker renders."""
        _worker.ensure_running()
        if _worker.active_request is not self._compile_request:
            reply = self._send_request(self._compile_request, _MAX_CPU_SECONDS)
            if "error" in reply:
                raise UserError(f"{self.name} is not valid Jinja: {reply['error']}.")
            _worker.active_request = self._compile_request

    def _send_request(self, request: str, cpu_seconds: float) -> dict[str, str]:
        reply = _worker.send_request(request)
        if reply is None:
            reply = {"limit": f"{cpu_seconds:.1f} seconds of CPU time"}
        if "limit" in reply:
            raise UserError(
                f"{self.name} exceeds the limit of {reply['limit']}, for one conversation. "
                "Set Text.chat_template to another template."
            )
        return reply


class _Worker:
    """The child process, which is restarted when it has ended.

    Attributes:
        active_request: The request that compiled its current template.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.active_request: str | None = None
        self._process: Any = None
        atexit.register(self.stop_process)

    def ensure_running(self) -> None:
        if self._process is None or self._process.poll() is not None:
            self.stop_process()
            command = [sys.executable, "-P", _jinja_worker.__file__]
            # In a session of its own, it does not get the terminal's Ctrl-C. It exits when its input is closed.
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )

    def send_request(self, request: str) -> dict[str, str] | None:
        """Returns the reply, or None if the request ran out of CPU time."""
        try:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(request.encode() + b"\n")
                self._process.stdin.flush()
            line = self._process.stdout.readline()
        except BaseException:  # The unread reply would be taken for that of the next request.
            self.stop_process()
            raise
        if line.endswith(b"\n"):
            return json.loads(line)
        if (status := self._process.wait()) != -signal.SIGPROF:
            raise RunError(f"The process that renders the chat template exited with status {status}.")
        return None

    def stop_process(self) -> None:
        if self._process is not None:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()
        self._process = None
        self.active_request = None


_worker = _Worker()
