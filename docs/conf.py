"""Sphinx's settings. From the repository's root: `sphinx-build -W -c docs . site`."""

project = "surprise-ppl"
copyright = "the surprise-ppl developers"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*", "paper/*.md"]
root_doc = "docs/index"
html_theme = "furo"
html_title = project
html_extra_path = ["site/index.html"]
myst_heading_anchors = 3
default_role = "literal"  # docstrings mark code as Markdown does
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
