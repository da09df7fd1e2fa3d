"""The page builder: one HTML file that loads nothing else, and the files that it links to.

Every value is escaped. Whatever table a template shows is also written as CSV, Markdown and LaTeX.
"""

import html
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

lazy from jinja2 import Environment, PackageLoader, StrictUndefined

from lmaudit.report.figures import Chart
from lmaudit.report.tables import Table
from lmaudit.specs import CorpusSpec
from lmaudit.specs.redaction import redact_paths

MIN_SECTIONS_FOR_CONTENTS = 3
_TABLE_FORMATS = {"CSV": "csv", "LaTeX": "tex", "Markdown": "md"}
_MIN_IMAGE_SCALE, _PIXELS_PER_INCH = 0.9, 96
_MAX_LISTED_PATHS = 3


@dataclass(frozen=True)
class EmbeddedChart:
    chart: Chart
    stacked: Chart | None
    """The same chart for a narrow screen. None if `chart` fits one."""


def describe_corpus(spec: CorpusSpec) -> str:
    """Return the corpus's name with its paths or Hub id, since a preset such as `files` names no text."""
    paths = list(spec.sources or (spec.path if isinstance(spec.path, tuple) else filter(None, [spec.path])))
    parts = [*map(str, paths[:_MAX_LISTED_PATHS]), *filter(None, [spec.subset])]
    if len(paths) > _MAX_LISTED_PATHS:
        parts.append(f"and {len(paths) - _MAX_LISTED_PATHS:,} more")
    return f"{spec.name} ({', '.join(parts)})" if parts else spec.name


def render_page(
    file_name: str, template: str, *, title: str, subtitle: str, table_prefix: str = "tables/", **values: Any
) -> dict[str, str]:
    """Return the text of `file_name` and of each table's files, by relative path.

    `template` extends `base.html`, and `subtitle` names the text that was measured. The page has a
    placeholder for each chart. Absolute paths are redacted from every expression, except those that the
    template escapes with `| e`.
    """
    files: dict[str, str] = {}
    defined: set[str] = set()

    def link_table(table: Table) -> dict[str, str]:
        files.update({table_prefix + name: text for name, text in table.render_files().items()})
        return {label: quote(f"{table_prefix}{table.name}.{end}") for label, end in _TABLE_FORMATS.items()}

    def has_new_definition(table: Table) -> bool:
        count = len(defined)
        defined.update(table.list_definitions())
        return len(defined) > count

    environment = Environment(
        loader=PackageLoader("lmaudit.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if hasattr(value, "__html__") else redact_paths(value),
    )
    environment.globals |= {"link_table": link_table, "has_new_definition": has_new_definition}
    page = environment.get_template(template).render(
        **values, title=title, subtitle=subtitle, version=version("lmaudit")
    )
    return {file_name: _add_contents(page)} | files


def embed_charts(page: str, charts: Mapping[str, EmbeddedChart], figure_directory: str) -> str:
    """Replace each placeholder in `page` with the image, caption and links of the chart that it names."""

    def render_chart(placeholder: re.Match[str]) -> str:
        chart, stacked = charts[placeholder[1]].chart, charts[placeholder[1]].stacked
        caption, source = html.escape(redact_paths(chart.caption)), ""
        if stacked:
            max_width = round(_MIN_IMAGE_SCALE * _PIXELS_PER_INCH * chart.figure.get_figwidth())
            source = f'<source media="(max-width: {max_width + 40}px)" srcset="{stacked.to_data_uri()}">'
        links = " ".join(
            f'<a href="{quote(f"{figure_directory}/{name}")}">{label}</a>'
            for label, name in chart.file_names.items()
        )
        return (
            f'<picture>{source}<img src="{chart.to_data_uri()}" alt="{caption}"></picture>'
            f'<figcaption class="note">{caption} <span class="links">{links}</span></figcaption>'
        )

    return re.sub(r"<!--chart:(.+?)-->", render_chart, page)


def _add_contents(page: str) -> str:
    """Number the `h2` headings of `page`, and link to them before the first if there are several."""
    links: list[str] = []

    def add_anchor(heading: re.Match[str]) -> str:
        anchor = f"section-{len(links) + 1}"
        links.append(f'<a href="#{anchor}">{heading[1]}</a>')
        return f'<h2 id="{anchor}">{heading[1]}</h2>'

    page = re.sub(r"<h2>(.*?)</h2>", add_anchor, page, flags=re.DOTALL)
    if len(links) < MIN_SECTIONS_FOR_CONTENTS:
        return page
    return page.replace(
        "<h2 ", f'<nav aria-label="Contents"><b>Contents</b> {" ".join(links)}</nav>\n<h2 ', 1
    )
