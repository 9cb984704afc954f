"""Read the manual's pages and the shell commands that they show."""

import re

from tests.support.ranks import ROOT

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))
}
TUTORIALS = sorted(name for name in PAGES if name.startswith("docs/tutorials/"))


def shell_blocks(text):
    """Each block as a list of commands. A `console` block shows their output too, which is dropped."""
    for kind, block in re.findall(r"^```(bash|sh|console)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        lines = re.sub(r" +#.*", "", block).replace("\\\n", "").splitlines()
        yield [line[2:] for line in lines if line.startswith("$ ")] if kind == "console" else lines
