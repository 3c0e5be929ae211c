"""Validation of the dims that a user names, and stacking of a Dataset's variables into one array."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from .array_layout import expand_to_three_modes
from .arrays import NUMERIC_KINDS, to_numeric_array

VARIABLE = "variable"  # the dim that runs over a Dataset's data variables
type Dims = tuple[Hashable, ...]


def to_name_tuple(names: Any) -> Dims:
    """Return a sequence of names, or a single name, as a tuple."""
    return tuple(names) if isinstance(names, tuple | list | range | np.ndarray) else (names,)


def format_names(names: Iterable[Hashable]) -> str:
    return ", ".join(map(repr, names))


def make_unique_name(name: str, existing_names: Iterable[Hashable]) -> str:
    """Return the first of ``name``, ``name_2``, ``name_3``, ... that is not among ``existing_names``."""
    existing_names = set(existing_names)
    candidate = name
    suffix = 2
    while candidate in existing_names:
        candidate = f"{name}_{suffix}"
        suffix += 1
    return candidate


def check_modes(dims: Any) -> tuple[Dims, ...]:
    """Return the dims of each of the three modes. A model of fewer modes leaves some empty."""
    modes = [to_name_tuple(entry) for entry in dims] if isinstance(dims, tuple | list) else []
    if len(modes) not in (1, 2, 3) or not all(modes):
        raise ValueError(
            f"dims must name one to three modes in order, such as ('variable', 'lat', 'lon') or ('station',); "
            f"got {dims!r}. To use more dims, stack some into one mode with a tuple: "
            "(('variable', 'level'), 'lat', 'lon')"
        )
    feature_dims = sum(modes, ())
    repeated_dims = {dim for dim in feature_dims if feature_dims.count(dim) > 1}
    if repeated_dims:
        raise ValueError(f"dims names {format_names(repeated_dims)} more than once; each dim belongs to one mode")
    return expand_to_three_modes(modes)


def require_dims(dims: Sequence[Hashable], data_dims: Iterable[Hashable], parameter: str) -> None:
    """Raise a ValueError that names ``parameter`` unless all ``dims`` are among ``data_dims``."""
    data_dims = list(data_dims)
    unknown_dims = [dim for dim in dims if dim not in data_dims]
    if unknown_dims:
        raise ValueError(
            f"{parameter} names {format_names(unknown_dims)}, which the data lacks. "
            f"Its dims are {format_names(data_dims)}"
        )


def check_sample_dims(sample_dim: Any, data_dims: Dims, feature_dims: Dims) -> Dims:
    """Return the dims that ``sample_dim`` names or, if it is None, the one dim that is not a feature dim."""
    remaining_dims = tuple(dim for dim in data_dims if dim not in feature_dims)
    if sample_dim is None:
        if not remaining_dims:
            raise ValueError("dims uses every dim of the data, and leaves none for the samples")
        if len(remaining_dims) > 1:
            raise ValueError(
                f"the dims {format_names(remaining_dims)} are all left over. Name the sample dims with sample_dim="
            )
        return remaining_dims
    sample_dims = to_name_tuple(sample_dim)
    require_dims(sample_dims, data_dims, "sample_dim")
    if not sample_dims or len({*sample_dims, *feature_dims}) < len(sample_dims) + len(feature_dims):
        raise ValueError(f"sample_dim must name dims that are distinct and not in dims; got {sample_dim!r}")
    extra_dims = [dim for dim in remaining_dims if dim not in sample_dims]
    if extra_dims:
        raise ValueError(
            f"the data also has {format_names(extra_dims)}, in neither dims nor sample_dim. Select one label of "
            "each, or add them to a mode or to sample_dim with a tuple"
        )
    return sample_dims


def has_variable_dim(dataset: xr.Dataset, feature_dims: Dims) -> bool:
    """Return whether `VARIABLE` is a feature dim that runs over the data variables, and not a dim of their own."""
    return VARIABLE in feature_dims and all(VARIABLE not in dataset.variables[name].dims for name in dataset.data_vars)


def _get_exclusion_reason(variable: xr.Variable, required_dims: Dims, grid_dims: Dims) -> str | None:
    """Return why a variable cannot be fitted, or None if it can."""
    missing_dims = [dim for dim in required_dims if dim not in variable.dims]
    if missing_dims:
        return f"lacks {format_names(missing_dims)}"
    if set(variable.dims) <= set(grid_dims):
        return "lacks a sample dim"
    if variable.dtype.kind not in NUMERIC_KINDS:
        return "is not numeric"
    return None


def select_variables(
    dataset: xr.Dataset, modes: Sequence[Dims], sample_dim: Any, variables: Any
) -> tuple[list[Hashable], dict[str, str]]:
    """Return the names of the variables to fit, and the reason for skipping each of the others.

    A variable may lack the dims that are stacked with `VARIABLE`, as surface pressure lacks levels.
    """
    feature_dims: Dims = sum(modes, ())
    is_stacked = has_variable_dim(dataset, feature_dims)
    optional_dims = next(mode for mode in modes if VARIABLE in mode) if is_stacked else ()
    grid_dims = tuple(dim for dim in feature_dims if not (is_stacked and dim == VARIABLE))
    require_dims(grid_dims, dataset.dims, "dims")
    sample_dims = () if sample_dim is None else to_name_tuple(sample_dim)
    require_dims(sample_dims, dataset.dims, "sample_dim")

    required_dims = tuple(dim for dim in (*sample_dims, *grid_dims) if dim not in optional_dims)
    reasons = {
        name: _get_exclusion_reason(dataset.variables[name], required_dims, grid_dims) for name in dataset.data_vars
    }
    if variables is None:
        names = [name for name, reason in reasons.items() if reason is None]
    else:
        names = list(to_name_tuple(variables))
        if len(set(names)) < len(names) or not set(names) <= set(reasons):
            raise ValueError(f"variables must be distinct names among {format_names(reasons)}; got {variables!r}")

    problems = "; ".join(f"{name!r} {reasons[name]}" for name in names or reasons if reasons[name])
    if not names:
        raise ValueError(f"there is nothing to fit along these dims: {problems or 'no variable was given'}")
    if problems:
        raise ValueError(f"variable {problems}, so it cannot be fitted along these dims. Drop it from variables=")
    if len(names) > 1 and not is_stacked:
        raise ValueError(
            f"the variables {format_names(names)} could each be fitted. Add {VARIABLE!r} to dims to fit them all, "
            "or select one with variables="
        )
    return names, {str(name): reason or "not selected" for name, reason in reasons.items() if name not in names}


def stack_variables(
    dataset: xr.Dataset,
    variables: Mapping[Hashable, xr.Variable],
    is_stacked: bool,
    missing_dims: Mapping[Hashable, Dims],
) -> xr.DataArray:
    """Return ``variables`` as one array with the dataset's coordinates, along `VARIABLE` if ``is_stacked``.

    Each variable is first broadcast along its ``missing_dims``.
    """
    broadcast_variables = {}
    for name, variable in variables.items():
        added_sizes = {dim: dataset.sizes[dim] for dim in missing_dims.get(name, ()) if dim in dataset.sizes}
        broadcast_variables[name] = variable.set_dims({**variable.sizes, **added_sizes})
    dims = next(iter(broadcast_variables.values())).dims
    if any(set(variable.dims) != set(dims) for variable in broadcast_variables.values()):
        listing = "; ".join(f"{name!r} has ({format_names(variable.dims)})" for name, variable in variables.items())
        raise ValueError(f"the variables do not share their dims: {listing}. Select some that do with variables=")

    arrays = [
        to_numeric_array(variable.transpose(*dims).data, f"variable {name!r}")
        for name, variable in broadcast_variables.items()
    ]
    grid = dataset.coords.to_dataset()
    grid = grid.drop_dims([dim for dim in grid.dims if dim not in dims])
    if not is_stacked:
        return xr.DataArray(arrays[0], grid.coords, dims)

    # The first dim usually runs over the samples. Keeping it first avoids a second copy.
    values = np.stack(arrays, axis=min(1, len(dims)))
    stacked = xr.DataArray(values, grid.drop_vars(VARIABLE, errors="ignore").coords, (*dims[:1], VARIABLE, *dims[1:]))
    label_dtype = None if all(isinstance(name, str) for name in variables) else object
    return stacked.assign_coords({VARIABLE: np.array(list(variables), label_dtype)})
