"""Run notebooks in this environment. `--save` writes them back with their outputs."""

import argparse
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def run(path: Path, save: bool) -> None:
    notebook = nbformat.read(path, as_version=4)
    # Timestamps would change every cell of a saved file at every run.
    NotebookClient(notebook, timeout=900, record_timing=False, coalesce_streams=True).execute(cwd=path.parent)
    move_logs_to_terminal(notebook)
    if save:
        nbformat.write(notebook, path)


def move_logs_to_terminal(notebook: nbformat.NotebookNode) -> None:
    """What goes to stderr has this machine's paths and clock in it, so it is shown and not saved."""
    for cell in notebook.cells:
        for log in [output for output in cell.get("outputs", ()) if output.get("name") == "stderr"]:
            sys.stderr.write(log.text)
            cell.outputs.remove(log)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="+", type=Path)
    parser.add_argument("--save", action="store_true")
    arguments = parser.parse_args()
    for path in arguments.notebooks:
        print(f"Running {path}", flush=True)
        run(path, arguments.save)
