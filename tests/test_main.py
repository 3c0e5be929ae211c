"""The command line."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from examples import DIMS, make_dataset, make_smooth_fields

import ttcov_nb as tt
from ttcov_nb.__main__ import main

LAND_MASK = np.arange(20).reshape(4, 5) % 7 == 0
DATASET = make_dataset(np.where(LAND_MASK, np.nan, make_smooth_fields(30, (3, 4, 5))))


@pytest.fixture(autouse=True)
def data_file(tmp_path, monkeypatch):
    """Each test runs beside data.nc, and must leave it unchanged."""
    monkeypatch.chdir(tmp_path)
    DATASET.to_netcdf("data.nc")
    content = Path("data.nc").read_bytes()
    yield
    assert Path("data.nc").read_bytes() == content


@pytest.mark.slow
def test_command_runs_paper_experiment():
    result = subprocess.run([sys.executable, "-m", "ttcov_nb"], capture_output=True, text=True, check=True)
    sample_error, hardtth_error, default_error = (float(line.split()[-1]) for line in result.stdout.splitlines()[1:])
    assert sample_error == pytest.approx(0.611, abs=0.02)
    assert hardtth_error == pytest.approx(0.082, abs=0.01)
    assert default_error < 0.06


def test_command_fits_and_saves(capsys):
    assert main(["data.nc", "--dims", "variable+lat", "lon", "--ranks", "2", "2", "-o", "model.nc"]) == 0
    actual = tt.load("model.nc")
    expected = DATASET.ttcov.fit((("variable", "lat"), "lon"), ranks=(2, 2))
    assert repr(actual) == repr(expected)
    assert repr(actual) in capsys.readouterr().out
    xr.testing.assert_identical(actual.to_dense(), expected.to_dense())
    xr.testing.assert_identical(actual.mean, expected.mean)


def test_command_accepts_undecodable_dates():
    DATASET.assign_coords(time=("time", np.arange(30.0), {"units": "months since 1958-01-01"})).to_netcdf("months.nc")
    assert main(["months.nc", "--dims", *DIMS]) == 0


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("./data.nc", "is the input file"),
        ("directory/../data.nc", "is the input file"),
        ("hard_link.nc", "is the input file"),
        ("symbolic_link.nc", "is the input file"),
        ("directory", "is a directory"),
        ("missing/../data.nc", "does not exist"),
        ("missing/model.nc", "does not exist"),
    ],
)
def test_output_path_is_checked_before_fitting(output, message, capsys):
    os.link("data.nc", "hard_link.nc")
    Path("symbolic_link.nc").symlink_to("data.nc")
    Path("directory").mkdir()
    assert main(["data.nc", "--dims", *DIMS, "-o", output]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert printed.err.count("\n") == 1
    assert message in printed.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "'lat': 4"),
        (["--dims", ",".join(DIMS)], "with spaces between them"),
        (["--dims", "x", "y"], "which the data lacks"),
    ],
)
def test_invalid_dims_error_names_cause(arguments, message, capsys):
    assert main(["data.nc", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_csv_file_error_shows_conversion(capsys):
    DATASET.t.isel(lat=1).to_pandas().to_csv("stations.csv")
    assert main(["stations.csv"]) == 1
    assert "pandas.read_csv('stations.csv', index_col=0) to ttcov_nb.fit" in capsys.readouterr().err


def test_command_refuses_a_truncated_netcdf3_file(capsys):
    DATASET.drop_vars("time").to_netcdf("old.nc", format="NETCDF3_64BIT", unlimited_dims=["time"])
    Path("old.nc").write_bytes(Path("old.nc").read_bytes()[:-2000])
    assert main(["old.nc", "--dims", "variable", "lat", "lon"]) == 1
    assert "truncated" in capsys.readouterr().err


def test_command_fills_a_record(capsys):
    record = DATASET.where(np.random.default_rng(0).random((30, 4, 5)) > 0.2 + 0 * DATASET.t)
    record.to_netcdf("gaps.nc")
    assert main(["gaps.nc", "--dims", *DIMS, "--sample-dim", "time", "--fill", "--validate", "-o", "filled.nc"]) == 0
    output = capsys.readouterr().out
    assert f"{int(record.to_dataarray().count()):,} observed" in output
    assert "interpolation in time" in output
    xr.testing.assert_allclose(xr.load_dataset("filled.nc"), record.ttcov.fill(DIMS, "time").to_dataset())
