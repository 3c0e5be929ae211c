"""Comparison, conversion and derivation of CF ``units`` attributes."""

import re
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
lazy import pint

_DIMENSIONLESS = ("", "1")


@cache
def _load_registry() -> Any:
    """Return cf_xarray's pint registry, which parses UDUNITS strings such as "m s-1".

    Importing it replaces pint's application registry. That is undone, because the user's existing quantities could
    not be combined with those of another registry.
    """
    application_registry = pint.get_application_registry().get()
    registry = import_module("cf_xarray.units").units
    pint.set_application_registry(application_registry)
    return registry


@cache
def _parse_units(units: str) -> Any:
    """Return the pint unit, or None for text that pint cannot parse, such as "dBZ"."""
    registry = _load_registry()
    try:
        return registry.Unit(units)
    except Exception:  # pint's parser also lets tokenizer, assertion and arithmetic errors through.
        return None


def are_equivalent(first: str, second: str) -> bool:
    """Return whether converting between two units changes no value, as for "K" and "kelvin"."""
    if first == second:
        return True
    first_unit = _parse_units(first)
    second_unit = _parse_units(second)
    if first_unit is None or second_unit is None:
        return False
    values = np.array([0.0, 1.0])  # Two values determine an affine conversion.
    try:
        converted = _load_registry().convert(values, first_unit, second_unit)
    except pint.PintError:
        return False
    return np.allclose(converted, values, rtol=1e-12, atol=0)


def convert_quantity(quantity: Any, units: str, name: str) -> Any:
    """Convert a pint quantity of any registry to CF ``units``. ``name`` is for error messages."""
    unit = _parse_units(units)
    try:
        return quantity.to(units if unit is None else f"{unit:D}")
    except (TypeError, AttributeError, ValueError) as error:
        raise ValueError(
            f"{name} is in '{quantity.units}', and cannot be converted to the model's {units!r}"
        ) from error


def _parenthesize(units: str) -> str:
    is_single_symbol = re.fullmatch(r"[^\W\d]+|%", units)
    return units if is_single_symbol else f"({units})"


def raise_to_power(units: str | None, exponent: int) -> str | None:
    """Return the units of a power. None stands for unknown units."""
    if units is None or units in _DIMENSIONLESS:
        return units
    return f"{_parenthesize(units)}^{exponent}"


def multiply_units(first: str | None, second: str | None) -> str | None:
    """Return the units of a product. None stands for unknown units."""
    if first is None or second is None:
        return None
    if first == second:
        return raise_to_power(first, 2)
    if first in _DIMENSIONLESS:
        return get_difference_attrs(second)["units"]
    if second in _DIMENSIONLESS:
        return get_difference_attrs(first)["units"]
    return f"{_parenthesize(first)} {_parenthesize(second)}"


def to_attrs(units: str | None) -> dict[str, str]:
    """Return the attributes that declare these units."""
    return {} if units is None else {"units": units}


def get_difference_attrs(units: str | None) -> dict[str, str]:
    """Return the attributes of a difference between values in these ``units``, such as a standard deviation.

    A temperature gets the ``units_metadata`` of CF section 3.1.2. pint ignores that attribute, so a scale with an
    offset also gets pint's name for its differences, which converts without the offset.
    """
    unit = None if units is None else _parse_units(units)
    if unit is None or unit.dimensionality != {"[temperature]": 1}:
        return to_attrs(units)
    zero = _load_registry().Quantity(0.0, unit)
    difference_unit = (zero - zero).units
    return {
        "units": str(units) if difference_unit == unit else f"{difference_unit:D}",
        "units_metadata": "temperature: difference",
    }
