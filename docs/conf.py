"""The site. Pages with code cells are run as it is built, and the gallery's notebooks keep their saved outputs."""

import logging
import os

from docutils import nodes
from latex2mathml.converter import convert

import pymc_priorcv

project, author = "pymc_priorcv", "The pymc_priorcv developers"
version = release = pymc_priorcv.__version__
copyright = f"2026, {author}"

extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.intersphinx",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
]
exclude_patterns = ["_build"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode, nb_execution_timeout, nb_execution_raise_on_error = "auto", 600, True
nb_execution_in_temp, nb_execution_excludepatterns = True, ["gallery/*"]
nb_output_stderr = "remove"
nb_merge_streams = True
autodoc_typehints, autodoc_member_order = "none", "bysource"
napoleon_use_rtype, napoleon_preprocess_types = False, True
napoleon_type_aliases = {"pymc.Model": "pymc.model.core.Model", "ELPDData": "arviz_stats.utils.ELPDData"}
os.environ.pop("MPLBACKEND", None)  # The pages need their own, which shows figures inline.

html_theme, html_title = "pymc_sphinx_theme", project
html_static_path, html_css_files = ["_static"], ["site.css"]
html_show_sourcelink, html_sidebars = False, {"tutorial": [], "contributing": []}
html_theme_options = {
    # The theme's defaults are PyMC's own analytics, search, links and donations.
    "google_analytics_id": "",
    "use_search_override": False,
    "navbar_end": ["theme-switcher"],
    "secondary_sidebar_items": ["page-toc"],
}

intersphinx_timeout = 5
intersphinx_mapping = {
    "pymc": ("https://www.pymc.io/projects/docs/en/stable/", None),
    "arviz_stats": ("https://python.arviz.org/projects/stats/en/stable/", None),
    "pandas": ("https://pandas.pydata.org/docs/", None),
    "xarray": ("https://docs.xarray.dev/en/stable/", None),
}
# With no network, the names of other packages are left as plain text.
logging.getLogger("sphinx.sphinx.ext.intersphinx").addFilter(lambda record: "failed to reach" not in str(record.msg))

html_math_renderer = "mathml"


def as_mathml(translator, node):
    """Browsers draw MathML themselves, so a page fetches no script for its formulas."""
    translator.body.append(convert(node.astext(), display="block" if isinstance(node, nodes.math_block) else "inline"))
    raise nodes.SkipNode


def setup(app):
    app.add_html_math_renderer("mathml", (as_mathml, None), (as_mathml, None))
