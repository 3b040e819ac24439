"""`save-pretrained`."""

from raysegda import api
from raysegda.cli.app import app
from raysegda.cli.options import Model, Out


@app.command()
def save_pretrained(model: Model, out: Out) -> None:
    """Write a model that came from another library back in that library's format."""
    files = api.save_pretrained(model, out)
    print(f"Wrote {', '.join(file.name for file in files)} to {out}")
