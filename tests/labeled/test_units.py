"""Units of inputs and outputs, with pint as the oracle."""

import subprocess
import sys

import numpy as np
import pint
import pint_xarray  # noqa: F401
import pytest
import xarray as xr
from examples import DIMS, make_data_array, make_smooth_fields
from numpy.testing import assert_allclose

import ttcov_nb as tt

DA = make_data_array(make_smooth_fields(30, (3, 4, 5)))


def fit_in_units(units):
    return DA.assign_attrs(units=units).ttcov.fit(DIMS, method="kronecker")


def test_quantities_are_converted_or_rejected():
    model = DA.ttcov.fit(DIMS)
    celsius = DA.pint.quantify().pint.to("degC")
    assert model.score(celsius) == pytest.approx(model.score(DA))
    assert model.impute(celsius).units == "K"
    assert celsius.ttcov.fit(DIMS).score(DA.pint.quantify()) == pytest.approx(model.score(DA))
    with pytest.raises(ValueError, match="cannot be converted"):
        model.score(DA.assign_attrs(units="m").pint.quantify())
    with pytest.raises(TypeError, match="has units"):
        tt.fit(celsius.data)


def test_quantity_is_converted_to_udunits_string():
    model = fit_in_units("m s-1")
    speed = DA.assign_attrs(units="m/s").pint.quantify()
    assert model.score(speed.pint.to("km/hour")) == pytest.approx(model.score(DA.drop_attrs()))
    noise = xr.DataArray(1e3).pint.quantify("cm^2/s^2")
    assert_allclose(model.condition(speed[0], noise).mean, model.condition(speed[0], 0.1).mean)


@pytest.mark.parametrize(
    ("model_units", "data_units"),
    [("K", "kelvin"), ("m s-1", "m/s"), ("kg m-2 s-1", "kg/m2/s"), ("hPa", "millibar"), ("degC", "degree_Celsius")],
)
def test_equivalent_spellings_are_accepted(model_units, data_units):
    model = fit_in_units(model_units)
    data = DA.assign_attrs(units=data_units)
    assert model.score(data) == model.score(DA.drop_attrs())
    assert model.solve(data).units == model.solve(DA.assign_attrs(units=model_units)).units


@pytest.mark.parametrize(
    ("model_units", "data_units"), [("K", "degC"), ("m", "mm"), ("1", "%"), ("dBZ", "("), ("m", "s")]
)
def test_different_units_raise(model_units, data_units):
    with pytest.raises(ValueError, match="and the model in"):
        fit_in_units(model_units).score(DA.assign_attrs(units=data_units))


@pytest.mark.parametrize(("units", "kelvin_per_unit"), [("degC", 1), ("Celsius", 1), ("degF", 5 / 9), ("K", 1)])
def test_standard_deviation_converts_without_offset(units, kelvin_per_unit):
    model = fit_in_units(units)
    _, std = model.impute(DA.assign_attrs(units=units).where(DA.lat > 11), return_std=True)
    assert std.units_metadata == "temperature: difference"
    assert_allclose(std.pint.quantify().pint.to("K").pint.magnitude, kelvin_per_unit * std.values)


def test_variance_in_celsius_converts_without_offset():
    variance = fit_in_units("degC").variance()
    assert_allclose(variance.pint.quantify().pint.to("K^2").pint.magnitude, variance)


def test_coordinate_units_are_checked():
    def assign_lat_units(units):
        return DA.assign_coords(lat=DA.lat.assign_attrs(units=units))

    model = assign_lat_units("m").ttcov.fit(DIMS, method="kronecker")
    assert np.isfinite(model.score(assign_lat_units("meter")))
    for data in (assign_lat_units("km"), assign_lat_units("km").pint.quantify()):
        with pytest.raises(ValueError, match="coordinate 'lat' is in"):
            model.score(data)


@pytest.mark.slow
def test_pint_is_imported_lazily_and_keeps_its_application_registry():
    code = """
import sys
from ttcov_nb.labeled.units import are_equivalent
assert "pint" not in sys.modules
import pint
length = pint.Quantity(1, "m")
assert are_equivalent("m s-1", "m/s")
assert (length + pint.Quantity(1, "m")).magnitude == 2
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def fit_with_attrs(**attrs):
    values = np.random.default_rng(0).normal(size=(30, 4))
    data = xr.DataArray(values, dims=("time", "x"), attrs=attrs)
    return data, data.ttcov.fit(("x",), "time", method="kronecker")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attrs", "offset"),
    [
        *(({"units": units}, 273.15) for units in ("deg C", "degrees C", "degree Celsius", "degrees_C")),
        ({"units": "degC", "units_metadata": "temperature: difference"}, 0),
        ({"units": "Kelvin"}, 0),
    ],
)
def test_kelvin_quantity_is_converted_to_each_spelling(attrs, offset):
    data, model = fit_with_attrs(**attrs)
    quantity = pint.UnitRegistry(force_ndarray_like=True).Quantity(data.values + offset, "K")
    assert_allclose(model.mahalanobis(xr.DataArray(quantity, dims=data.dims)), model.mahalanobis(data))


@pytest.mark.parametrize("units", ["m.s-1", "m/s", "meter second-1"])
def test_udunits_spellings_match(units):
    data, model = fit_with_attrs(units="m s-1")
    assert model.score(data.assign_attrs(units=units)) == model.score(data)
