"""Tune LPR's lr and omega on validation rows, for a small worst drop and a high final accuracy."""

import optuna

import mindgap

FIXED = ["strategy=lpr", "tasks=2", "steps=40", "model.hidden=[64]", "logger=none"]


def train(lr: float, omega: float, *more: str) -> mindgap.Run:
    return mindgap.train([*FIXED, f"lr={lr:.3g}", f"omega={omega:.3g}", *more])


def objective(trial: optuna.Trial) -> tuple[float, float]:
    lr = trial.suggest_float("lr", 0.1, 3, log=True)
    omega = trial.suggest_float("omega", 0.001, 1, log=True)
    run = train(lr, omega, "data.validation=0.2")
    if run.summary["status"] != "complete":  # a collapsed model has no drop either, and would win on that
        raise optuna.TrialPruned(run.summary["status"])
    return run.metrics["worst_drop"], run.metrics["final_acc"]


study = optuna.create_study(directions=["minimize", "maximize"], sampler=optuna.samplers.TPESampler(seed=0))
study.optimize(objective, n_trials=4)  # few, so that the example is quick

# A model that barely learns barely drops. So: the smallest drop among those within two points of the best accuracy.
best_accuracy = max(trial.values[1] for trial in study.best_trials)
chosen = min((trial for trial in study.best_trials if trial.values[1] >= best_accuracy - 2), key=lambda t: t.values[0])
metrics = train(**chosen.params).metrics  # the test rows are used only here
print(f"{chosen.params}: worst drop {metrics['worst_drop']:.1f}, final accuracy {metrics['final_acc']:.1f}")
