import numpy as np

from experiments import fit_cost_model
from tensorcore.tuning.sm90 import COST_MODEL, ProblemShape, estimate_cycles, list_configs


def test_the_fit_recovers_the_model_that_generated_the_timings():
    true_model = COST_MODEL._replace(launch_cycles=6000, k_tile_cycles=90, l2_bytes_per_cycle=8000)
    timings = []
    for m, n, k_tile_count in np.random.default_rng(0).integers((16, 64, 1), (4096, 4096, 64), (8, 3)).tolist():
        shape = ProblemShape(batch_count=1, m=m, n=n, k_tile_count=k_tile_count)
        microseconds = {
            config: estimate_cycles(shape, config, fit_cost_model.TARGET, true_model) / 1755
            for config in list_configs(shape, fit_cost_model.TARGET)
        }
        timings.append(fit_cost_model.ShapeTimings(shape, microseconds))
    fitted_model = fit_cost_model.fit_model(timings)
    assert np.abs(fit_cost_model.compute_log_errors(timings, COST_MODEL)).max() > 0.05
    assert np.abs(fit_cost_model.compute_log_errors(timings, fitted_model)).max() < 0.01
    assert fit_cost_model.compute_regrets(timings, fitted_model).max() < 1.01
