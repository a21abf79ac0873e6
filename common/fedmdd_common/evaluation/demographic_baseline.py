"""The demographic baseline: an L2-regularised linear model of age and sex, under the task's own loss.

For an outcome, it also has the baseline score. It is fitted by Newton's method from sums over subjects, so
that federated and local evaluation share code.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.models.loss_derivatives import differentiate_loss
from fedmdd_common.tasks import get_task
from fedmdd_common.tasks.task import get_labels

NEWTON_STEP_COUNT = 6


def list_covariates(study: Study) -> tuple[str, ...]:
    """Return the columns that the baseline of `study` takes."""
    return ("age", "sex", *([study.outcome.scale] if study.outcome else []))


def get_parameter_shape(study: Study) -> tuple[int, int]:
    """Return the shape of the baseline's parameters, which have a row for each covariate and the bias.

    The columns are the input's mean, the inverse of its std, and a weight for each output.
    """
    return len(list_covariates(study)) + 1, 2 + get_task(study).output_count


def get_moment_shapes(study: Study) -> dict[str, tuple[int, ...]]:
    """Return the shape of each array of `sum_covariate_moments`, by name."""
    return {"by_class": (len(study.classes),), "moments": (3, len(list_covariates(study)))}


def sum_covariate_moments(subjects: Sequence[PreparedSubject], study: Study) -> dict[str, Floats]:
    """Return the class counts of `subjects`, and the count, sum and sum of squares of each covariate."""
    covariates = _get_covariates(subjects, study)
    powers = [np.isfinite(covariates), np.nan_to_num(covariates), np.nan_to_num(covariates) ** 2]
    class_counts = np.bincount(get_labels(subjects), minlength=len(study.classes))
    return {"by_class": class_counts.astype(float), "moments": np.sum(powers, axis=1, dtype=float)}


def get_derivative_shapes(study: Study) -> dict[str, tuple[int, ...]]:
    """Return the shape of one subject's arrays of `compute_loss_derivatives`, by name."""
    weight_count = (len(list_covariates(study)) + 1) * get_task(study).output_count
    return {"gradient": (weight_count,), "hessian": (weight_count, weight_count)}


def compute_loss_derivatives(
    subjects: Sequence[PreparedSubject], study: Study, parameters: Floats, class_counts: Sequence[float]
) -> dict[str, Floats]:
    """Return the gradient and Hessian of each subject's loss with respect to the weights in `parameters`.

    Each array has a leading axis of `subjects`. For classification, the loss is class-balanced by
    `class_counts`, the counts of all training subjects.
    """
    task, inputs, counts = get_task(study), _build_inputs(subjects, study, parameters), np.array(class_counts)
    balanced_weights = counts.sum() / max(np.count_nonzero(counts), 1) / np.maximum(counts, 1)
    loss_weights = task.get_loss_weights(balanced_weights)[get_labels(subjects)]
    outputs = inputs @ parameters[:, 2:]
    gradient, hessian = differentiate_loss(task.compute_loss, task.get_targets(subjects), outputs)
    size = parameters[:, 2:].size
    return {
        "gradient": np.einsum("p,pf,pk->pfk", loss_weights, inputs, gradient).reshape(-1, size),
        "hessian": np.einsum("p,pf,pg,pkl->pfkgl", loss_weights, inputs, inputs, hessian).reshape(
            -1, size, size
        ),
    }


def fit_parameters(
    study: Study,
    total: dict[str, Floats],
    aggregate_derivatives: Callable[[int, Floats], tuple[Mapping[str, Floats], float]],
) -> Floats:
    """Return the parameters of the age-and-sex baseline, fitted by `NEWTON_STEP_COUNT` Newton steps.

    `total` is the sum of `sum_covariate_moments` over the sites, which standardises the inputs.
    `aggregate_derivatives(step, parameters)` must return the sum of `compute_loss_derivatives` over
    the subjects, and the standard deviation of its noise.
    `get_parameter_shape` describes the result.
    """
    known_counts, sums, squares = total["moments"]
    parameters, mean = np.zeros(get_parameter_shape(study)), sums / np.maximum(known_counts, 1)
    std = np.sqrt(np.maximum(squares - sums * mean, 0) / max(total["by_class"].sum(), 1))
    parameters[:, 0], parameters[:, 1] = [*mean, 0], [*np.where(std > 1e-3, std, np.inf), 1]
    parameters[:, 1] = 1 / parameters[:, 1]
    output_count = parameters.shape[1] - 2
    # This equals scikit-learn's default penalty, which for two classes applies to one weight vector, not two.
    penalty = np.repeat([2 if output_count == 2 else 1] * len(list_covariates(study)) + [1e-4], output_count)
    for step in range(NEWTON_STEP_COUNT):
        derivatives, noise_std = aggregate_derivatives(step, parameters)
        gradient = derivatives["gradient"] + penalty * parameters[:, 2:].ravel()
        parameters = parameters.copy()
        # Noise can make the Hessian indefinite, so no curvature counts as less than the noise could explain.
        hessian = (derivatives["hessian"] + derivatives["hessian"].T) / 2 + np.diag(penalty)
        curvatures, directions = np.linalg.eigh(hessian)
        newton_step = directions @ (gradient @ directions / np.maximum(curvatures, 3 * noise_std))
        parameters[:, 2:] -= newton_step.reshape(-1, output_count)
    return parameters


def fit_parameters_locally(subjects: Sequence[PreparedSubject], study: Study) -> Floats:
    """Return the baseline's parameters, fitted on `subjects` without a federation."""
    total = sum_covariate_moments(subjects, study)

    def sum_derivatives(step: int, parameters: Floats) -> tuple[dict[str, Floats], float]:
        derivatives = compute_loss_derivatives(subjects, study, parameters, total["by_class"].tolist())
        return {name: values.sum(axis=0) for name, values in derivatives.items()}, 0

    return fit_parameters(study, total, sum_derivatives)


def compute_outputs(subjects: Sequence[PreparedSubject], study: Study, parameters: Floats) -> Floats:
    """Return the outputs (n_subjects, n_outputs) of the baseline with `parameters` for `subjects`."""
    outputs: Floats = _build_inputs(subjects, study, parameters) @ parameters[:, 2:]
    return outputs


def _get_covariates(subjects: Sequence[PreparedSubject], study: Study) -> Floats:
    """Return the values (n_subjects, n_covariates) of `list_covariates`. A missing value is NaN."""
    names, rows = list_covariates(study), [prepared.subject.get_numeric_values() for prepared in subjects]
    return np.array([[row.get(name, np.nan) for name in names] for row in rows]).reshape(-1, len(names))


def _build_inputs(subjects: Sequence[PreparedSubject], study: Study, parameters: Floats) -> Floats:
    """Return the standardised covariates and a column of 1. A missing value gets the training mean."""
    inputs: Floats = np.nan_to_num(
        (np.c_[_get_covariates(subjects, study), np.ones(len(subjects))] - parameters[:, 0])
        * parameters[:, 1]
    )
    return inputs
