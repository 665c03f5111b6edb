"""`vacate.command`: any program as a stage."""

import functools
import numbers
import os
import re
import shutil
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from vacate_stages.messages import OUTPUT_VARIABLE
from vacate_stages.process import command as programs
from vacate_stages.process import handling, worker

from ._options import Options, StageOptions
from ._stage import Stage, output_dir

Word = str | int | float | os.PathLike[str]

_OUTPUT_DIR = "{output_dir}"
_PART = re.compile(r"""[^\s,;|&<>()'"=]+""")


def command(argv: Sequence[Word], /, **options: Unpack[StageOptions]) -> Stage[..., Path]:
    """A stage that runs a program, with no shell. A call appends its arguments, and gives the output folder."""
    return Stage(Program(checked_argv(argv)), Options(preload=()).changed(options))


class Program:
    """Run the program with these arguments appended, and give its output folder."""

    def __init__(self, argv: list[str]) -> None:
        self.argv, self.__name__ = argv, name_of(argv)
        self._runs = tuple(argv)  # what a learned budget is kept under
        self._is_program = True
        self._for_resume_key = functools.partial(_with_its_files, argv)

    def __call__(self, *arguments: Any) -> Path:
        # Between two programs, as in a map, whatever the first has left must end, and its memory must come back.
        worker.leave_after_this_job()
        for number in handling.WARNINGS:  # they are for the program, and a handler does not outlast its start
            signal.signal(number, lambda *_: None)
        words, folder = _as_words(arguments), output_dir()
        argv = [word.replace(_OUTPUT_DIR, str(folder)) for word in (*self.argv, *words)]
        env = {name: text.replace(_OUTPUT_DIR, str(folder)) for name, text in os.environ.copy().items()}
        programs.check(programs.start(argv, env | {OUTPUT_VARIABLE: str(folder)}).wait())
        return folder


def checked_argv(argv: Any) -> list[str]:
    if isinstance(argv, str | bytes) or not isinstance(argv, Sequence) or not argv:
        raise TypeError(
            f"give the program and its arguments as a list, such as ['python', 'prepare.py'], not {argv!r}. "
            "There is no shell; for one, write ['sh', '-c', LINE]"
        )
    return _as_words(argv)


def name_of(argv: list[str]) -> str:
    """A short name for a command, such as "python prepare.py"."""
    return " ".join([os.path.basename(word) for word in argv[:2] if not word.startswith(("-", "{"))])[:60]


def _as_words(given: Sequence[Any]) -> list[str]:
    words = []
    for one in given:
        if isinstance(one, str | bytes | os.PathLike):
            words.append(os.fsdecode(one))
        elif isinstance(one, numbers.Number) and not isinstance(one, bool):
            words.append(str(one))
        elif isinstance(one, Sequence):
            words += _as_words(one)
        else:
            raise TypeError(
                f"a program's arguments are strings, numbers, paths, or lists of those, not a {type(one).__name__}. "
                "Turn it into text, or save it in a file and give the path"
            )
    return words


def _with_its_files(
    argv: list[str], args: Sequence[Any], kwargs: Mapping[str, Any], env: Mapping[str, str]
) -> tuple[Any, Any, list[str]]:
    """A resume key covers the files that its texts name, so it gets the program's path, and those in a shell's line."""
    parts = [part for word in (*argv, *args) if isinstance(word, str) for part in _PART.findall(word)]
    return (*args, shutil.which(argv[0], path=env.get("PATH")), [*filter(os.path.isfile, parts)]), kwargs, []
