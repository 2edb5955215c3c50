"""The W&B workspace. Its keys are those that `training/mirror.py` logs."""

import wandb_workspaces.reports.v2 as wr
import wandb_workspaces.workspaces as ws


def workspace(entity: str, project: str, tasks: int = 4) -> ws.Workspace:
    def lines(title: str, *keys: str) -> wr.LinePlot:
        return wr.LinePlot(title=title, x="Step", y=list(keys), smoothing_type="none")  # smoothing would hide the dip

    def against(title: str, metric: str, setting: str) -> wr.ScatterPlot:
        return wr.ScatterPlot(title=title, x=wr.Config(setting), y=wr.SummaryMetric(metric), log_x=True)

    axes = [wr.Config("lr"), wr.Config("omega"), wr.SummaryMetric("stability_gap"), wr.SummaryMetric("final_acc")]
    sections = {
        "Accuracy per task": [
            *(lines(f"Task {task}", f"acc/task_{task}") for task in range(1, tasks + 1)),
            lines("Mean over seen tasks", "acc/mean"),
            lines("Training loss", "train/loss"),
        ],
        "The gap": [
            against("Gap against η", "stability_gap", "lr"),
            against("Gap against ω", "stability_gap", "omega"),
            wr.ParallelCoordinatesPlot(columns=[wr.ParallelCoordinatesPlotColumn(axis) for axis in axes]),
        ],
        "The trade-off": [
            wr.ScatterPlot(
                title=f"Final accuracy against {words}", x=wr.SummaryMetric(key), y=wr.SummaryMetric("final_acc")
            )
            for key, words in (("worst_drop", "worst drop"), ("wc_acc", "WC-ACC"))
        ],
        "Probes": [
            wr.LinePlot(title="CKA with each layer before the switch", x="Step", metric_regex="cka/.*"),
            lines("Feature norms", "norms/memory", "norms/incoming"),
            lines("AAR's scales", "scale/incoming", "scale/memory"),
            wr.MediaBrowser(media_keys=[f"figures/{name}" for name in ("accuracy", "cka", "norms", "tsne")]),
        ],
    }
    view = ws.Workspace(
        name="mindgap",
        entity=entity,
        project=project,
        sections=[ws.Section(name=name, panels=panels, is_open=True) for name, panels in sections.items()],
        runset_settings=ws.RunsetSettings(groupby=[ws.Config("setting")]),
    )
    view._to_model()  # what `save` would send, which validates it
    return view
