"""The line of code that reproduces a fit or a fill."""

import inspect
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from .session import PER_SAMPLE_OPTIONS, UNRANKED_METHODS, FitSettings


def get_caller_namespace() -> Mapping[str, Any]:
    """Get a live view of the local and global variables of the code that called into this package."""
    frame = inspect.currentframe()
    while frame is not None and str(frame.f_globals.get("__name__")).startswith("ttcov_nb."):
        frame = frame.f_back
    return {} if frame is None else ChainMap(frame.f_locals, frame.f_globals)


def _find_variable_name(value: Any, parameter: str, namespace: Mapping[str, Any]) -> str:
    """Find a public variable that is bound to ``value``, or else return an unbound placeholder for ``parameter``."""
    for name, bound_value in namespace.items():
        if bound_value is value and not name.startswith("_"):
            return name
    placeholder = f"YOUR_{parameter.upper()}"
    while placeholder in namespace:
        placeholder += "_"
    return placeholder


def format_fit_call(
    data: Any, fixed_options: Mapping[str, Any], settings: FitSettings, namespace: Mapping[str, Any]
) -> str:
    """Format the call of ``data.ttcov.fit`` with these options, naming arrays by their variables in ``namespace``."""
    arguments = {"dims": repr(settings.dims)}
    for name, value in fixed_options.items():
        if value is None or value is True:  # the default of every fixed option
            continue
        is_array = name in PER_SAMPLE_OPTIONS and not isinstance(value, str)
        arguments[name] = _find_variable_name(value, name, namespace) if is_array else repr(value)
    if settings.method not in UNRANKED_METHODS:
        arguments["ranks"] = repr(settings.ranks)
    arguments["method"] = repr(settings.method)
    arguments["n_iter"] = repr(settings.n_iter)
    if settings.penalty is not None:
        arguments["penalty"] = repr(settings.penalty)
    argument_list = ", ".join(f"{name}={text}" for name, text in arguments.items())
    return f"{_find_variable_name(data, 'data', namespace)}.ttcov.fit({argument_list})"


def format_fill_call(data: Any, fixed_options: Mapping[str, Any], dims: Any, namespace: Mapping[str, Any]) -> str:
    """Format the call of ``data.ttcov.fill`` that the Fill panel shows."""
    arguments = {"dims": dims} | {name: fixed_options[name] for name in ("sample_dim", "variables")}
    argument_list = ", ".join(f"{name}={value!r}" for name, value in arguments.items() if value is not None)
    return f"{_find_variable_name(data, 'data', namespace)}.ttcov.fill({argument_list})"
