"""HTML from templates that escape every value: the report, and the cards that notebooks show."""

from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(**values)


def card(heading: str, table: pd.DataFrame, note: str) -> str:
    return render("card.html", heading=heading, table=table, note=note)
