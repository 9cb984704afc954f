import base64

import matplotlib

from megatron_ext.analysis.report import plots
from megatron_ext.analysis.report.page import Picture, Section, Table, render_page
from megatron_ext.geometry.edit import SITES
from tests.analysis.pages import AWKWARD, Page


def awkward_figure():
    with plots.paper_style():
        figure, (axes,) = plots.panels(1)
        axes.plot([1, 2], [1, 1e4])
        axes.set_title(AWKWARD)
        plots.log_axis(axes)
    return figure


def test_every_string_stays_text_and_the_page_needs_no_other_file():
    blocks = [
        AWKWARD,
        Table([AWKWARD], [[AWKWARD]], AWKWARD),
        Table([AWKWARD], [[AWKWARD]], AWKWARD, folded=True),
        Picture(awkward_figure(), AWKWARD),
    ]
    page = Page(render_page(AWKWARD, [Section(AWKWARD, blocks)]))
    assert "b" not in page.tags
    assert page.texts.count(AWKWARD) == 11
    assert ("alt", AWKWARD) in page.attributes
    (source,) = [value for name, value in page.attributes if name in ("src", "href")]
    svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")).decode()
    assert "<!-- 10³ -->" in svg
    assert "mathdefault" not in svg


def test_a_figure_ignores_the_users_style_and_leaves_it_alone():
    plain = plots.figure_bytes(awkward_figure(), "svg")
    with matplotlib.rc_context({"axes.facecolor": "red", "font.size": 30}):
        assert plots.figure_bytes(awkward_figure(), "svg") == plain
        assert matplotlib.rcParams["font.size"] == 30


def test_characters_that_the_font_lacks_are_escaped():
    assert plots.drawable("é $a$ 漢\n") == "é $a$ \\u6f22\\n"


def test_every_site_has_its_own_colour_marker_and_label():
    for key in "color", "marker", "label":
        assert len({plots.site_style(site)[key] for site in SITES}) == len(SITES)
