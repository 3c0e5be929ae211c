"""The library changes nothing in its user's process."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import multiprocessing, numpy as np, pint, psutil, xarray as xr
import ttcov_nb
from ttcov_nb.runtime.progress import report_progress, show_progress

registry = pint.get_application_registry().get()
data = xr.DataArray(np.random.default_rng(0).normal(size=(20, 4)), dims=("time", "x"), attrs={"units": "m s-1"})
with show_progress(True, delay_seconds=0):
    report_progress("Fitting", 0.5)
    data.ttcov.fit(("x",), "time").impute(data.assign_attrs(units="m/s"), return_std=True)

assert pint.get_application_registry().get() is registry
assert multiprocessing.get_start_method(allow_none=True) is None
assert not psutil.Process().children()
import cf_xarray.units, pint_xarray
assert data.pint.quantify().pint.units.is_compatible_with("km/h")
"""


def test_fit_leaves_pint_and_multiprocessing_as_they_were():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
