"""Comparison, conversion and derivation of CF ``units`` attributes."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
lazy import pint

_DIMENSIONLESS = ("", "1")
_TEMPERATURE = re.compile(
    r"(?<![^\W\d])(?:(?:deg(?:ree)?s?[ _]?|° ?)([CKF]|celsius|kelvin|fahrenheit)|(celsius|kelvins?|fahrenheit))"
    r"(?![^\W\d])",
    re.IGNORECASE,
)
_TEMPERATURE_NAMES = {"C": "degC", "K": "kelvin", "F": "degF"}
_DIRECTION = re.compile(r"\bdegrees?_?(?:north|east|N|E)\b")


def _translate_udunits(units: str) -> str:
    """Rewrite the UDUNITS spellings that pint would refuse or misread, such as "m.s-1" and "deg C"."""
    units = _TEMPERATURE.sub(lambda match: _TEMPERATURE_NAMES[(match[1] or match[2])[0].upper()], units)
    units = _DIRECTION.sub("degree", units)
    units = re.sub(r"\b[A-Z][A-Za-z]{3,}\b", _lower_unit_name, units)
    units = re.sub(r"(?<=[^\W_)])[.·](?=[^\W\d])", " ", units)
    return re.sub(r"(?<![\d.][eE])(?<=[^\W\d_]|\))(-?\d+)\b", r"**\1", units)


def _lower_unit_name(match: re.Match[str]) -> str:
    """UDUNITS ignores the case of names, such as "Pascal", and keeps that of symbols, such as "GtC"."""
    return match[0] if match[0] in _load_registry() else match[0].lower()


@cache
def _load_registry() -> Any:
    """Return a private pint registry. Importing cf_xarray's would replace the user's application registry."""
    registry: Any = pint.UnitRegistry()
    registry.define("practical_salinity_unit = [] = psu = PSU")
    return registry


@cache
def _parse_units(units: str) -> Any:
    """Return the pint unit, or None for text that pint cannot parse, such as "dBZ"."""
    registry = _load_registry()
    try:
        return registry.Unit(_translate_udunits(units))
    except Exception:  # pint's parser also lets tokenizer, assertion and arithmetic errors through.
        return None


def are_equivalent(first: str, second: str, is_difference: bool = False) -> bool:
    """Return whether converting between two units changes no value, as for "K" and "kelvin"."""
    if is_difference:
        first, second = (get_difference_attrs(units)["units"] for units in (first, second))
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


def convert_quantity(quantity: Any, units: str, name: str, is_difference: bool = False) -> Any:
    """Convert a pint quantity of any registry to CF ``units``. ``name`` is for error messages."""
    unit = _parse_units(get_difference_attrs(units)["units"] if is_difference else units)
    try:
        source = quantity - type(quantity)(0, quantity.units) if is_difference else quantity
        return source.to(units if unit is None else f"{unit:D}")
    except (TypeError, AttributeError, ValueError) as error:
        raise ValueError(
            f"{name} is in '{quantity.units}', and cannot be converted to the model's {units!r}"
        ) from error


def is_temperature_difference(*attribute_sets: Mapping[Any, Any]) -> bool:
    """Return whether any ``units_metadata`` declares differences, which convert without an offset (CF 3.1.2)."""
    kinds = {"".join(str(attrs.get("units_metadata")).split()) for attrs in attribute_sets}
    if {"temperature:difference", "temperature:on_scale"} <= kinds:
        raise ValueError("units_metadata differs: only one of the data and the model holds temperature differences")
    return "temperature:difference" in kinds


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
