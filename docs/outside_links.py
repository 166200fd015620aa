"""A MkDocs hook that takes the files which the manual links to outside `docs/` into the site.

Pages link as they lie in the repository, so that they can be read there too.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
LINK = re.compile(r"(?<=\]\()(?![a-z]+:)[^)#\s]+")
OUTSIDE = "repository/"


def on_files(files, config):
    pages = [f"docs/{page.src_uri}" for page in files.documentation_pages()]
    while pages:
        page = pages.pop()
        for link in LINK.findall((ROOT / page).read_text("utf-8")):
            path = _in_repository(link, page)
            is_new = not path.startswith("docs/") and _on_site(path) not in files.src_uris
            # A link to nothing is left for MkDocs to report.
            if is_new and (ROOT / path).is_file():
                files.append(File.generated(config, _on_site(path), content=_content(path)))
                pages += [path] if path.endswith(".md") else []
    return files


def on_page_markdown(markdown, page, **_):
    uri = page.file.src_uri
    if uri.endswith(".py.md"):
        return markdown
    source = uri.removeprefix(OUTSIDE) if uri.startswith(OUTSIDE) else f"docs/{uri}"

    def relinked(link):
        target = _on_site(_in_repository(link[0], source))
        return posixpath.relpath(target, posixpath.dirname(uri) or ".")

    # Every other piece is a block of code, where `f[0](x)` is no link.
    pieces = markdown.split("```")
    pieces[::2] = [LINK.sub(relinked, piece) for piece in pieces[::2]]
    return "```".join(pieces)


def _in_repository(link, page):
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def _on_site(path):
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return OUTSIDE + path + (".md" if path.endswith(".py") else "")


def _content(path):
    content = (ROOT / path).read_bytes()
    return f"# {path}\n\n```python\n{content.decode()}```\n" if path.endswith(".py") else content
