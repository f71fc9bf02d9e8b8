"""Stack Exchange's HTML as plain text."""

from typing import Any

from bs4 import BeautifulSoup, CData, NavigableString, Tag

from leandpo.data.values import Skip

MAX_TAGS = 20_000  # the parser's time can grow as their square
BLOCKS = {"p", "pre", "li", "br", "tr", "blockquote", "h1", "h2", "h3", "h4"}


def html_to_text(html: str) -> str:
    """A line break follows each block. They are added on one walk, as each edit of the tree would search it."""
    if str(html).count("<") > MAX_TAGS:
        raise Skip(f"over {MAX_TAGS:,} HTML tags in one post")
    texts = []
    waiting: list[Any] = [BeautifulSoup(f"<div>{html}</div>", "html.parser")]
    while waiting:
        node = waiting.pop()
        if isinstance(node, Tag):
            has_break = isinstance(node.next_sibling, str) and node.next_sibling.startswith("\n")
            if node.name in BLOCKS and not has_break:
                waiting.append("\n")
            waiting += reversed(node.contents)
        elif type(node) in (str, NavigableString, CData):  # not comments, scripts or styles
            texts.append(node)
    return "".join(texts).strip()
