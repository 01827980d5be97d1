"""Runs a page's examples, and stores what they print: `python docs/refresh.py PAGE.md ...`.

The `python` blocks of a page run in order, as one `example.py` in an empty folder. A `text` block
holds what the `python` block before it prints. In a `console` block, each line that starts with
`$` is run in that folder, and the lines below it hold what it prints.

For the README this also draws `docs/report.png`, which needs Chromium.
"""

import io
import linecache
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

_BLOCK = re.compile(r"^```(python|text|console)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
_PICTURE = Path(__file__).resolve().with_name("report.png")


class Example:
    """One page's program, which runs in the working folder."""

    def __init__(self):
        self.file = Path("example.py").resolve()
        self.names = {"__name__": "__main__"}
        self.code = ""
        self.printed = ""

    def refreshed(self, page):
        """Return the page's text, with what its examples print today."""
        return _BLOCK.sub(self._refreshed_block, page)

    def _refreshed_block(self, match):
        language, body = match.groups()
        if language == "python":
            self._run_python(body)
        elif language == "text":
            body = self.printed
        else:
            commands = [line for line in body.splitlines() if line.startswith("$ ")]
            body = "".join(f"{line}\n{_run_command(line[2:])}" for line in commands)
        return f"```{language}\n{body}```"

    def _run_python(self, block):
        padding = "\n" * self.code.count("\n")  # so that a report's line numbers are the file's
        self.code += block
        self.file.write_text(self.code)
        linecache.checkcache(str(self.file))
        with redirect_stdout(io.StringIO()) as printed:
            exec(compile(padding + block, str(self.file), "exec"), self.names)
        self.printed = printed.getvalue()


def _run_command(command):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "COLUMNS": "100"}
    done = subprocess.run(command, shell=True, env=environment, stdout=subprocess.PIPE, text=True)
    return done.stdout


def draw(saved_report):
    """Write the top of an HTML report as the README's picture."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 960, "height": 1200})
        page.goto(Path(saved_report).resolve().as_uri())
        last = page.locator(".dv-suspect").first.bounding_box()
        top = {"x": 0, "y": 0, "width": 960, "height": last["y"] + last["height"] + 8}
        page.screenshot(path=_PICTURE, clip=top)


def main():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for page in [Path(each).resolve() for each in sys.argv[1:]]:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            page.write_text(Example().refreshed(page.read_text()))
            if page.name == "README.md":
                draw("report.html")
            os.chdir(page.parent)


if __name__ == "__main__":
    main()
