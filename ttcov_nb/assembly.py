"""Create a model from given factors."""

from collections.abc import Hashable, Sequence
from math import isqrt
from typing import Any

import numpy as np
import xarray as xr

from .covariance.covariance import TrainCovariance
from .decomposition.train import TensorTrain
from .estimation.estimate import Estimate, FitReport
from .labeled.array_layout import Layout
from .labeled.arrays import to_numeric_array
from .labeled.layout import LabeledLayout
from .labeled.stacking import VARIABLE, Dims
from .linalg.elementwise import to_double
from .model import Model
from .runtime import Array, Shape
from .runtime.blas import limit_blas_threads

_FACTOR_NAMES = ("U", "W", "V")
_RANK_AXIS_COUNTS = (1, 2, 1)
_PLACEHOLDER_DIMS = ("first", "middle", "last")  # `Model.factors` gives these to a mode that has no dims.
_HERMITIAN_RTOL = 1e-5  # Above the rounding error of float32 factors.
_MAX_LOG10_SCALE = 100  # Squared entries must stay within the range of float64.


@limit_blas_threads()
def from_factors(U: Any, W: Any, V: Any, mean: Any = None) -> Model:
    """Create the model whose covariance is ``sum_jk kron(U[j], kron(W[j, k], V[k]))``.

    Parameters
    ----------
    U, W, V : array or DataArray
        Either matrices (J, p, p), (J, K, q, q) and (K, r, r), as in `Model.factors`, or the flattened matrices
        (p*p, J), (J, q*q, K) and (r*r, K) that `hardtth` and `decompose` return. They need not be orthonormal.
        Their sum must be symmetric, or Hermitian. DataArrays, with dims ordered as in `Model.factors`, give a
        labeled model.
    mean : array, DataArray or Dataset, optional
        Zero by default. It broadcasts over the cells, and NaN leaves a cell out. A labeled mean also gives the model
        its variables' names and units.

    Returns
    -------
    Model
        With arrays, modes of length 1 have no axis unless ``mean`` has three axes.

    Examples
    --------
    >>> import ttcov_nb as tt
    >>> S = tt.simulate.tensor_train(0, (3, 4, 5), ranks=(2, 2), seed=0).truth.to_dense()
    >>> model = tt.from_factors(*tt.hardtth(tt.kernels.rearrange(S, 3, 4, 5), (2, 2)))
    >>> bool(np.allclose(model.to_dense(), S))
    True
    """
    factors = (U, W, V)
    layout: Layout
    if all(isinstance(factor, xr.DataArray) for factor in factors):
        matrices, layout = _read_labeled_factors(factors, mean)
        train = _create_train(matrices)
    elif any(isinstance(factor, xr.DataArray) for factor in factors):
        types = ", ".join(type(factor).__name__ for factor in factors)
        raise TypeError(f"U, W and V must be all DataArrays or all arrays, got {types}")
    else:
        train = _create_train(factors)
        layout = _create_array_layout(train.shape, keeps_all_axes=np.ndim(mean) == 3)
    _require_hermitian(train)

    cell_means = _read_mean(mean, layout, train.W.dtype)
    train = train.normalize()
    covariance = TrainCovariance.from_train(train, ~np.isnan(cell_means))
    return Model(Estimate(covariance, cell_means, train, FitReport(method="factors")), layout)


def _create_train(factors: Sequence[Any]) -> TensorTrain:
    """Validate three arrays in either layout, and convert them to one double-precision dtype."""
    arrays = [to_double(to_numeric_array(factor, name)) for factor, name in zip(factors, _FACTOR_NAMES)]
    given_shapes = ", ".join(str(array.shape) for array in arrays)
    for array, name in zip(arrays, _FACTOR_NAMES):
        if not np.isfinite(array).all():
            raise ValueError(f"{name} has NaN, masked or infinite entries")

    U, W, V = (array.astype(np.result_type(*arrays)) for array in arrays)
    if (U.ndim, W.ndim, V.ndim) == (2, 3, 2):
        U = _unflatten_matrices(U.T, "U")
        W = _unflatten_matrices(W.swapaxes(1, 2), "W")
        V = _unflatten_matrices(V.T, "V")
    is_valid = (
        (U.ndim, W.ndim, V.ndim) == (3, 4, 3)
        and W.shape[:2] == (len(U), len(V))
        and all(factor.size > 0 and factor.shape[-2] == factor.shape[-1] for factor in (U, W, V))
    )
    if not is_valid:
        raise ValueError(
            "U, W and V must have shapes (J, p, p), (J, K, q, q) and (K, r, r), or (p*p, J), (J, q*q, K) and "
            f"(r*r, K), with no empty axis; got {given_shapes}"
        )

    exponents = np.log10([np.abs(factor).max() or 1.0 for factor in (U, W, V)])
    if max(*np.abs(exponents), abs(exponents.sum())) > _MAX_LOG10_SCALE:
        raise ValueError(
            f"the largest entries of U, W and V are {10**exponents}, and they and their product must lie between "
            f"1e-{_MAX_LOG10_SCALE} and 1e{_MAX_LOG10_SCALE}. Rescale them"
        )
    return TensorTrain(U, W, V)


def _unflatten_matrices(rows: Array, name: str) -> Array:
    length = isqrt(rows.shape[-1])
    if length**2 != rows.shape[-1]:
        raise ValueError(
            f"{name} must hold flattened square matrices, but their length {rows.shape[-1]} is not a perfect square. "
            "Decompose the tensor that tt.kernels.rearrange makes from a covariance"
        )
    return rows.reshape(*rows.shape[:-1], length, length)


def _require_hermitian(train: TensorTrain) -> None:
    """Raise ValueError unless ``|T - T^H| <= rtol * |T|``. Single factors need not be Hermitian."""
    J, K = train.ranks
    adjoint = train.adjoint
    core = train.pad((2 * J, 2 * K)).W
    core[J:, K:] = -adjoint.W
    difference = TensorTrain(np.concatenate([train.U, adjoint.U]), core, np.concatenate([train.V, adjoint.V]))
    # With orthonormal outer factors, a train has the Frobenius norm of its core.
    difference_norm = np.linalg.norm(difference.normalize().W)
    norm = np.linalg.norm(train.normalize().W)
    if difference_norm > _HERMITIAN_RTOL * norm:
        property_name = "Hermitian" if np.iscomplexobj(core) else "symmetric"
        raise ValueError(
            f"the matrix of U, W and V is not {property_name}: it differs from its adjoint by "
            f"{difference_norm / norm:.2g} of its Frobenius norm, and the tolerance is {_HERMITIAN_RTOL:g}"
        )


def _read_mean(mean: Any, layout: Layout, dtype: np.dtype) -> Array:
    """Convert ``mean`` to a new array (p, q, r)."""
    if mean is None:
        return np.zeros(layout.shape, dtype)
    values = layout.broadcast_to_cells(mean, "mean")
    if np.iscomplexobj(values) and dtype.kind != "c":
        raise TypeError("mean is complex, and the factors are real. Pass mean.real, or complex factors")
    if np.isinf(values).any() or np.isnan(values).all():
        raise ValueError("mean must have no infinite entry, and at least one that is not NaN")
    return np.array(values, dtype, order="C")


def _create_array_layout(shape: Shape, keeps_all_axes: bool) -> Layout:
    if keeps_all_axes:
        return Layout.from_shape(shape)
    if shape == (1, 1, 1):
        return Layout.from_shape((1,))
    return Layout(tuple((length,) if length > 1 else () for length in shape))


def _read_labeled_factors(factors: Sequence[xr.DataArray], mean: Any) -> tuple[list[Array], LabeledLayout]:
    """Extract the stacks of matrices from labeled factors, and the layout that their coordinates describe."""
    matrices = []
    modes = []
    sizes = []
    grids = []
    for mode, factor in enumerate(factors):
        rank_axis_count = _RANK_AXIS_COUNTS[mode]
        row_dims, column_dims = _split_matrix_dims(factor, rank_axis_count, _FACTOR_NAMES[mode])
        for row_dim, column_dim in zip(row_dims, column_dims):
            if row_dim in factor.indexes and column_dim in factor.indexes:
                column_order = factor.indexes[column_dim].get_indexer(factor.indexes[row_dim])
                if (column_order < 0).any():
                    raise ValueError(f"{_FACTOR_NAMES[mode]} has other labels along {column_dim!r} than {row_dim!r}")
                factor = factor.isel({column_dim: column_order})
        row_sizes = tuple(factor.sizes[dim] for dim in row_dims)
        length = int(np.prod(row_sizes))
        matrices.append(factor.values.reshape(*factor.shape[:rank_axis_count], length, length))

        has_placeholder_name = str(row_dims[0]).startswith(_PLACEHOLDER_DIMS[mode])
        is_placeholder = has_placeholder_name and row_sizes == (1,) and row_dims[0] not in factor.coords
        modes.append(() if is_placeholder else row_dims)
        sizes.append(() if is_placeholder else row_sizes)
        coords = factor.coords.to_dataset()
        grids.append(coords.drop_dims([dim for dim in coords.dims if dim not in modes[mode]]))

    grid = xr.merge(grids, compat="identical", join="exact").copy(deep=True)
    is_dataset = isinstance(mean, xr.Dataset)
    is_stacked = is_dataset and VARIABLE in grid.indexes
    variables = _get_variable_attrs(mean, list(grid.indexes[VARIABLE]) if is_stacked else None)
    return matrices, LabeledLayout(tuple(sizes), tuple(modes), grid, variables, is_dataset, is_stacked)


def _split_matrix_dims(factor: xr.DataArray, rank_axis_count: int, name: str) -> tuple[Dims, Dims]:
    """Split the dims after the rank dims into those of the rows and those of the columns."""
    matrix_dims = factor.dims[rank_axis_count:]
    row_dims = matrix_dims[: len(matrix_dims) // 2]
    column_dims = matrix_dims[len(row_dims) :]
    is_paired = len(row_dims) == len(column_dims) > 0 and all(
        str(column_dim).startswith(f"{row_dim}_") and factor.sizes[column_dim] == factor.sizes[row_dim]
        for row_dim, column_dim in zip(row_dims, column_dims)
    )
    if not is_paired:
        raise ValueError(
            f"{name} must have {rank_axis_count} rank dim(s), then the dims of the rows, then those of the columns, "
            f"such as ('lat', 'lat_2'); got {dict(factor.sizes)}. Transpose it, or pass arrays"
        )
    return row_dims, column_dims


def _get_variable_attrs(mean: Any, stacked_names: list[Hashable] | None) -> dict[Hashable, dict[str, str]]:
    """Get the model's variables and their attributes from a labeled mean."""
    if isinstance(mean, xr.Dataset):
        names = stacked_names or list(mean.data_vars)[:1]
        if set(names) != set(mean.data_vars) or not names:
            raise ValueError(
                f"mean must have exactly the variables of the factors, {names}; got {list(mean.data_vars)}"
            )
        arrays = [mean[name] for name in names]
    elif isinstance(mean, xr.DataArray):
        arrays = [mean]
    else:
        return {None: {}}
    return {array.name: {str(key): str(value) for key, value in array.attrs.items()} for array in arrays}
