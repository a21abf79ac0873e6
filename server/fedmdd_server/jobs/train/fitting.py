"""The steps from the subject counts to a trained model."""

from fedmdd_common.arrays import Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_server.aggregation.federation import Federation
from fedmdd_server.jobs.train import held_out, one_release, preprocessing, rounds, warm_start


def fit_model(federation: Federation, fitted: FittedStudy) -> tuple[FittedStudy, Floats, float]:
    """Fit the preprocessing, train and calibrate, and return (fitted study, weights, temperature)."""
    fitted, weights = fit_weights(federation, fitted)
    fitted, temperature = held_out.calibrate_model(federation, fitted, weights)
    return fitted, weights, temperature


def fit_weights(federation: Federation, fitted: FittedStudy) -> tuple[FittedStudy, Floats]:
    """Fit the preprocessing and train, and return the fitted study and the flat weights (n_weights,).

    A study with the one-release privacy method gets a linear model from one noisy aggregation of class
    contrasts. Any other study trains in federated rounds, from the run's base model or from new weights.
    """
    fitted = preprocessing.count_federation_subjects(federation, fitted)
    if fitted.study.uses_one_release:
        return one_release.train_one_release(federation, fitted)
    if base_model := warm_start.load_base_model(federation.run):
        fitted = warm_start.copy_base_preprocessing(fitted, base_model)
        return fitted, rounds.train_rounds(federation, fitted, base_model.weights)
    fitted = preprocessing.fit_feature_statistics(federation, fitted)
    fitted = preprocessing.select_features(federation, fitted)
    return fitted, rounds.train_rounds(federation, fitted)
