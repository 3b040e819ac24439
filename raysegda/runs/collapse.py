"""Noticing a class that has vanished from the pseudo-labels."""

from raysegda.runs.directory import RunDirectory

PREFIX = "pseudo/share/"  # logged by parts.diagnostics
RECENT_RECORDS = 3
MIN_PEAK, COLLAPSED = 1e-3, 0.02


def collapse_warning(run: RunDirectory) -> str | None:
    """Names each class that held 0.1% of the pseudo-labels, and lately under 2% of that peak."""
    records, config = run.records(), run.experiment().config
    warmup = config.source_steps + config.warmup_steps
    # A record averages the steps since the one before. In warm-up the labels are mostly noise.
    starts = [0, *(record.step for record in records)]
    settled = [r.metrics for r, start in zip(records, starts, strict=False) if start >= warmup]
    collapsed = []
    for key in settled[-1] if settled else []:
        if key.startswith(PREFIX):
            shares = [metrics[key] for metrics in settled]
            if max(shares) >= MIN_PEAK and max(shares[-RECENT_RECORDS:]) < COLLAPSED * max(shares):
                collapsed.append(key.removeprefix(PREFIX))
    if not collapsed:
        return None
    return (
        f"Warning: in {run.path.name}, {', '.join(collapsed)} vanished from the pseudo-labels. "
        "Try a slower teacher, a lower optim.lr, rare_class.enabled=true or tcr.keep=0.5."
    )
