"""MLflow's UI and registry."""

from __future__ import annotations


def ui(port: int = 5000) -> int:
    """Serve MLflow's UI for the store in use on 127.0.0.1, until interrupted."""
    from raysegda.tracking.store import Store

    return Store(create=False).serve_ui(port)


def promote(name: str, version: int) -> None:
    """Make that version of a registered model its `champion`, whatever the scores say."""
    from raysegda.tracking import registry
    from raysegda.tracking.store import Store

    registry.promote(Store(create=False), name, version)
