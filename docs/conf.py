"""The manual as a site: `sphinx-build -W docs site`."""

import dahuber_jax

project = html_title = "dahuber_jax"
release = dahuber_jax.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "code"  # Docstrings mark code with single backticks, as Markdown does.
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True

html_theme = "furo"
html_show_copyright = False


def keep_bars(app, what, name, obj, options, lines):
    """In a docstring |u| is an absolute value, and not a substitution."""
    lines[:] = [
        line if line.startswith((">>>", "...")) else line.replace("|", r"\|") for line in lines
    ]


def setup(app):
    app.connect("autodoc-process-docstring", keep_bars)
