"""Filling in the files of `templates/`."""

from typing import Any

from netslim.display import size_text


def render(name: str, **values: Any) -> str:
    """In an HTML template every value is escaped; in others, the `repr` filter makes one a literal."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("netslim.report"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"repr": repr, "size": size_text, "as": format}
    return environment.get_template(name).render(values)
