"""The layout of the W&B dashboard. Its panels use the keys that the trainer's `LoggerCallback` logs."""

import wandb_workspaces.reports.v2 as wr
import wandb_workspaces.workspaces as ws


def build_workspace(entity: str, project: str, tasks: int = 4) -> ws.Workspace:
    """Return a validated, unsaved W&B workspace for a project, with an accuracy panel for each of `tasks` tasks."""
    panels_by_section = {
        "Accuracy per task": _accuracy_panels(tasks),
        "The gap": _gap_panels(),
        "The trade-off": _trade_off_panels(),
        "Probes": _probe_panels(),
    }
    dashboard = ws.Workspace(
        name="mindgap",
        entity=entity,
        project=project,
        sections=[ws.Section(name=name, panels=panels, is_open=True) for name, panels in panels_by_section.items()],
        # "setting" is the W&B config key that is equal for runs that differ only in their seed.
        runset_settings=ws.RunsetSettings(groupby=[ws.Config("setting")]),
    )
    dashboard._to_model()  # builds what `save` would send, and so validates it
    return dashboard


def _accuracy_panels(task_count: int) -> list[wr.LinePlot]:
    """Return line plots of each task's accuracy, their mean, and the training loss."""
    panels = [_line_plot(f"Task {task}", f"acc/task_{task}") for task in range(1, task_count + 1)]
    panels.append(_line_plot("Mean over seen tasks", "acc/mean"))
    panels.append(_line_plot("Training loss", "train/loss"))
    return panels


def _gap_panels() -> list[wr.ScatterPlot | wr.ParallelCoordinatesPlot]:
    """Return plots of how the stability gap depends on the learning rate η and on LPR's ω."""
    gap = wr.SummaryMetric("stability_gap")
    axes = [wr.Config("lr"), wr.Config("omega"), gap, wr.SummaryMetric("final_acc")]
    return [
        wr.ScatterPlot(title="Gap against η", x=wr.Config("lr"), y=gap, log_x=True),
        wr.ScatterPlot(title="Gap against ω", x=wr.Config("omega"), y=gap, log_x=True),
        wr.ParallelCoordinatesPlot(columns=[wr.ParallelCoordinatesPlotColumn(axis) for axis in axes]),
    ]


def _trade_off_panels() -> list[wr.ScatterPlot]:
    """Return scatter plots of the final accuracy against the worst drop and against the worst-case accuracy."""
    final_accuracy = wr.SummaryMetric("final_acc")
    return [
        wr.ScatterPlot(title="Final accuracy against worst drop", x=wr.SummaryMetric("worst_drop"), y=final_accuracy),
        wr.ScatterPlot(title="Final accuracy against WC-ACC", x=wr.SummaryMetric("wc_acc"), y=final_accuracy),
    ]


def _probe_panels() -> list[wr.LinePlot | wr.MediaBrowser]:
    """Return plots of what the probes log, and a browser for the runs' figures."""
    return [
        wr.LinePlot(title="CKA with each layer before the switch", x="Step", metric_regex="cka/.*"),
        _line_plot("Feature norms", "norms/memory", "norms/incoming"),
        _line_plot("AAR's scales", "scale/incoming", "scale/memory"),
        wr.MediaBrowser(media_keys=[f"figures/{name}" for name in ("accuracy", "cka", "norms", "tsne")]),
    ]


def _line_plot(title: str, *keys: str) -> wr.LinePlot:
    """Return a plot of logged values over steps. It is not smoothed, because that would hide a short drop."""
    return wr.LinePlot(title=title, x="Step", y=list(keys), smoothing_type="none")
