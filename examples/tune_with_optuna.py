"""Tune LPR's `lr` and `omega` with Optuna, on validation data, for a small worst drop and a high final accuracy."""

import optuna

import mindgap

FIXED_SETTINGS = ["strategy=lpr", "tasks=2", "steps=40", "model.hidden=[64]", "logger=none"]
ACCURACY_TOLERANCE = 2  # percentage points


def train(lr: float, omega: float, *more_settings: str) -> mindgap.Run:
    """Run `mindgap train` in this process, and return the finished run."""
    return mindgap.train([*FIXED_SETTINGS, f"lr={lr:.3g}", f"omega={omega:.3g}", *more_settings])


def objective(trial: optuna.Trial) -> tuple[float, float]:
    """Return the worst drop and the final accuracy, on a fifth of the training data that is held out."""
    lr = trial.suggest_float("lr", 0.1, 3, log=True)
    omega = trial.suggest_float("omega", 0.001, 1, log=True)
    run = train(lr, omega, "data.validation=0.2")
    if run.summary["status"] != "complete":  # a model that never learned has no drop, and would win on that
        raise optuna.TrialPruned(run.summary["status"])
    return run.metrics["worst_drop"], run.metrics["final_acc"]


study = optuna.create_study(directions=["minimize", "maximize"], sampler=optuna.samplers.TPESampler(seed=0))
study.optimize(objective, n_trials=4)  # few, so that the example is quick

# A model that barely learns barely drops. So choose the smallest drop among the trials with nearly the best accuracy.
# A trial's `values` are what `objective` returned: the worst drop, and then the final accuracy.
best_accuracy = max(trial.values[1] for trial in study.best_trials)
accurate_trials = [trial for trial in study.best_trials if trial.values[1] >= best_accuracy - ACCURACY_TOLERANCE]
chosen = min(accurate_trials, key=lambda trial: trial.values[0])

metrics = train(**chosen.params).metrics  # only this last run uses the test data
print(f"{chosen.params}: worst drop {metrics['worst_drop']:.1f}, final accuracy {metrics['final_acc']:.1f}")
