"""`sketchax sample`."""

import argparse
import dataclasses
import os

from sketchax.cli._run_flags import add_run_flags, open_run_or_model
from sketchax.config import flags
from sketchax.errors import UserError, check_integer
from sketchax.storage import expand_home

_MINIMA = {"length": 1, "count": 1, "top_k": 1, "beams": 1, "seed": 0}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--prompt", action="append", dest="prompts", default=[], metavar="TEXT", help="a text to start from; repeatable"
    )
    add("--input", type=expand_home, metavar="FILE", help="a prompt on each line, or a series to continue")
    add("--output", type=expand_home, metavar="FILE", help="write the result here")
    add("--length", type=int, metavar="N", help="the maximum number of tokens or time steps to add")
    add("--count", type=int, metavar="N", help="samples for each prompt")
    add("--temperature", type=float, metavar="T", help="0 takes the most likely token")
    add("--top_k", type=int, metavar="K", help="sample from the K most likely tokens")
    add("--top_p", type=float, metavar="P", help="sample from the most likely tokens with this total probability")
    add("--beams", type=int, metavar="N", help="the width of a translation's beam search")
    add("--seed", type=int, default=0)
    add("--system", metavar="TEXT", help="a chat model's system prompt")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--chat", action="store_true", help="read a line for each turn (a chat model's default with no prompt)")
    add("--raw", action="store_true", default=None, help="continue the prompt, with no chat template")
    add_run_flags(parser, accepts_model=True)


def run_command(options: argparse.Namespace, args: flags.ConfigArgs) -> None:
    _check_options(options)
    from sketchax.cli._chat import run_conversation
    from sketchax.cli._published_model import PublishedModel
    from sketchax.tasks import LanguageModel, SampleRequest, sample_task

    options.prompts = tuple(options.prompts)
    request = SampleRequest(**{field.name: getattr(options, field.name) for field in dataclasses.fields(SampleRequest)})
    stored, experiment = open_run_or_model(options, args)
    if options.output and stored.depends_on_file(options.output):
        raise UserError(f"{options.output} is part of the run or of its data. Choose another --output.")
    task = experiment.task
    has_chat_flag = options.chat or options.system is not None
    if not isinstance(task, LanguageModel):
        if has_chat_flag or options.raw:
            raise UserError(f"--chat, --system and --raw do not apply to {type(task).__name__}.")
    elif not options.raw:
        is_chat_model = isinstance(stored, PublishedModel) and task.data.chat.has_template(task.data.tokenizer)
        if is_chat_model or has_chat_flag:
            request = dataclasses.replace(request, raw=False)
        has_prompt = request.prompts or request.input
        if options.chat or (task.is_chat_request(request) and not has_prompt):
            request.reject_flags("a conversation", "input", "output", "count")
            run_conversation(task, stored.restore_best_weights(task), request)
            return
    print(sample_task(task, stored.restore_best_weights(task), request))


def _check_options(options: argparse.Namespace) -> None:
    for name, minimum in _MINIMA.items():
        if getattr(options, name) is not None:
            check_integer(f"--{name}", getattr(options, name), minimum)
    if options.input and options.output and os.path.realpath(options.input) == os.path.realpath(options.output):
        raise UserError("--output would overwrite --input.")
