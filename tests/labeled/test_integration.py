"""Labeled models through the layers above the layout: files, refits, plots and conditioning."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from examples import make_smooth_fields
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import ttcov_nb as tt

X = make_smooth_fields(30, (1, 3, 4))[:, 0]
COLUMNS = pd.MultiIndex.from_product([["t", "p", "u"], [30, 10, 20, 40]], names=["variable", "station"])
INDEX = pd.MultiIndex.from_product([range(6), list("abcde")], names=["day", "member"])
WIDE = pd.DataFrame(X.reshape(30, 12), INDEX, COLUMNS)
TABLES = pytest.mark.parametrize("table", [WIDE["t"], WIDE.iloc[:, :0:-1]], ids=["flat", "incomplete MultiIndex"])


@TABLES
def test_table_model_is_saved_with_its_columns(table, tmp_path):
    model = tt.fit(table)
    model.save(tmp_path / "model.nc")
    loaded = tt.load(tmp_path / "model.nc")
    assert_frame_equal(loaded.to_dense(), model.to_dense())
    assert loaded.score(table.iloc[:, ::-1]) == pytest.approx(model.score(table))


def test_table_model_refits_by_column_name():
    weights = pd.Series(np.arange(1.0, 31), INDEX)
    actual = tt.fit(WIDE).refit(WIDE.iloc[:, ::-1], sample_weight=weights[::-1], classes="member")
    expected = tt.fit(X).refit(X, sample_weight=weights.to_numpy(), classes=np.tile(np.arange(5), 6))
    assert_allclose(actual.to_dense().loc[COLUMNS, COLUMNS], expected.to_dense())


@TABLES
def test_table_model_plots(table):
    plots = tt.fit(table).plot
    reordered = table.iloc[:, ::-1]
    try:
        assert len(plots.trust(reordered)) == 4
        assert len(plots.variance(data=reordered)) == 2
        assert len(plots.correlation(table.columns[1], reordered)) == 2
        assert len(plots.eofs(2, weights=1 / reordered.std())) == 2
        assert plots.factors()
    finally:
        plt.close("all")


def test_station_beside_land_stored_as_zero_raises():
    values = 285 + X
    values[:, :2, :2] = 0
    data = xr.DataArray(values, {"lat": np.arange(3.0), "lon": np.arange(4.0)}, ("time", "lat", "lon"))
    station = xr.DataArray([285.0], {"lat": ("station", [1.5]), "lon": ("station", [1.0])}, "station")
    with pytest.raises(ValueError, match=r"constant cell at lat=1\.0, lon=1\.0"):
        data.ttcov.fit(("lat", "lon")).condition(station, noise=0.1)
    analysis = data.where(data > 0).ttcov.fit(("lat", "lon")).condition(station, noise=0.1).mean
    assert 280 < analysis.min() <= analysis.max() < 295
