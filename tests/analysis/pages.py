"""Text that must stay text, and a reader of the pages that hold it."""

from html.parser import HTMLParser

AWKWARD = '<b>"a" & $\\nosuchcommand$</b>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.attributes = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)
