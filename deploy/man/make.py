"""Fills a manual page's template from a program's --help, so that the two cannot differ.

Usage: make.py PROGRAM TEMPLATE PAGE
"""

import re
import subprocess
import sys
from pathlib import Path

Entry = tuple[str, str]

# A command or flag with its placeholders, and then its explanation, which may go on below.
ENTRY = re.compile(
    r"^  ([a-z-]+(?: (?:\[[^]]*\]+|[A-Z][A-Zx,|:=.]*(?= )))*) +(.*(?:\n {8,}.*)*)", re.MULTILINE
)


def ask(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def entries(help_text: str) -> list[Entry]:
    return [(term, " ".join(text.split())) for term, text in ENTRY.findall(help_text)]


def escape(text: str) -> str:
    return r"\&" + text.replace("\\", r"\e").replace("-", r"\-").replace("~", r"\(ti")


def listing(items: list[Entry]) -> str:
    lines = []
    for term, text in items:
        name, _, values = term.partition(" ")
        lines += [".TP", rf"\fB{escape(name)}\fP \fI{escape(values)}\fP", escape(text + ".")]
    return "\n".join(lines)


def commands(program: str, general: list[Entry]) -> str:
    parts = []
    for term, summary in general:
        if not term.startswith("-"):
            own = entries(ask(program, term.split()[0], "--help"))
            parts += [f".SS {escape(term)}", escape(summary + ".")]
            parts.append(listing([entry for entry in own if entry not in general]))
    return "\n".join(filter(None, parts))


def main(program: str, template: str, page: str) -> None:
    help_text = ask(program, "--help")
    general = entries(help_text)
    settings = entries(help_text.partition("\nOptions:")[0])
    parts = {
        "VERSION": ask(program, "--version").split()[1],
        "OPTIONS": listing([entry for entry in general if entry[0].startswith("-")]),
        "KEYS": listing([(term[2:].replace(" ", " = ", 1), text) for term, text in settings]),
        "COMMANDS": commands(program, general),
    }
    text = re.sub(r"@([A-Z]+)@", lambda found: parts[found[1]], Path(template).read_text())
    Path(page).write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
