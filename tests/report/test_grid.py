"""Names stay text in every rendering of a table."""

import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from jax.scipy.stats import norm

import mlejax as mle
from tests.report.helpers import (
    ROW_COUNT,
    SPECIAL_NAMES,
    Y,
)


@pytest.mark.parametrize(
    "kind", ["observed", "opg", "sandwich", "hc1", mle.HAC(), mle.Cluster(np.arange(ROW_COUNT), Y > 0)]
)
@pytest.mark.filterwarnings("ignore::mlejax.FitWarning")
def test_reports_are_ascii(fit, kind):
    fit = fit.with_cov(kind)
    assert (str(fit.summary()) + fit.to_latex() + str(mle.compare([fit]))).isascii()


def test_summary_prints_on_an_ascii_console_without_optional_imports(tmp_path):
    mle.fit(lambda p, y: norm.logpdf(y, p["μ"]), {"μ": 0.0}, Y).save(tmp_path / "fit")
    script = (
        "import sys, jax, mlejax; print(mlejax.load(sys.argv[1]).summary());"
        "assert not {'pandas', 'scipy', 'matplotlib'} & set(sys.modules) and not jax.live_arrays()"
    )
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert rb"\u03bc" in subprocess.check_output([sys.executable, "-c", script, tmp_path / "fit"], env=environment)


def test_names_are_escaped_in_html(special_name_fit):
    for table in (special_name_fit, mle.compare({"<script>": special_name_fit})):
        page = ElementTree.fromstring(table._repr_html_().replace("<br>", "<br/>"))
        assert {f"b[{name}]" for name in SPECIAL_NAMES} <= {cell.text for cell in page.iter("td")}
        assert not [*page.iter("b"), *page.iter("script")]


def test_names_are_escaped_in_latex(special_name_fit):
    for latex in (
        special_name_fit.to_latex(),
        mle.compare({"a&b": special_name_fit}).to_latex(),
        special_name_fit.summary().to_latex(),
    ):
        assert r"50\% \& up\_to" in latex
        assert r"\$\textbackslash{}nosuch\$ \{\#\textasciitilde{}\textasciicircum{}\}" in latex
        rows = [line for line in latex.splitlines() if not line.startswith("\\")]
        assert len({len(re.findall(r"(?<!\\)&", line)) for line in rows}) == 1
        assert not any(line.startswith(("[", "*")) for line in rows)
