"""The notebooks under papermill, and as a reader with no kernel sees them. `pytest --nbval` runs their cells."""

import os
import re
import subprocess

import nbformat
import pytest

import fmlab
from fmlab.config.literals import parse_literal
from tests.browser import write_notebook
from tests.helpers import PROGRAMS, ROOT, TINY, on_cpu_only, write_photo_directory

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize(
    "given, meant", [("false", False), ("1e-4", 1e-4), (1e5, 100_000), ("None", None), ("a/b", "a/b")]
)
def test_parameter_literals_are_parsed(given, meant):
    assert parse_literal(given) == meant and type(parse_literal(given)) is type(meant)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_committed_notebook_shows_every_result(path):
    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    kinds = {kind for output in outputs for kind in output.get("data", {})}
    assert path.stat().st_size < 1.5e6 and notebook.metadata.kernelspec.name == "python3"
    assert all(cell.execution_count for cell in cells) and not any(
        o.output_type == "error" or o.get("name") == "stderr" for o in outputs
    )
    assert "image/png" in kinds and kinds <= {"image/png", "image/jpeg", "text/plain", "text/html"}
    assert cells[0].metadata.tags == ["parameters"]
    assert all(re.fullmatch(r"\w+ = [^=(]+", line) for line in cells[0].source.splitlines())


def papermill(directory, notebook, *arguments):
    """Under a terminal, as a person would run it. Returns the exit code and the text."""
    import pty

    ours, theirs = pty.openpty()
    command = [PROGRAMS / "papermill", notebook, "out.ipynb", "--log-output", *map(str, arguments)]
    environment = os.environ | {"PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"}
    with subprocess.Popen(command, cwd=directory, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as job:
        os.close(theirs)
        text = b""
        try:
            while block := os.read(ours, 65536):
                text += block
        except OSError:  # how Linux reports that the other side has closed
            pass
    os.close(ours)
    return job.returncode, text.decode()


@pytest.mark.slow
@on_cpu_only
def test_the_main_job_on_a_directory_with_two_workers(tmp_path):
    write_photo_directory(tmp_path / "photos", 12)
    parameters = {"data": "photos", "size": 8, "steps": "4e0", "batch_size": 4, "ema": "false", "gpus": 2}
    arguments = [word for pair in parameters.items() for word in ("-p", *pair)]
    code, text = papermill(tmp_path, NOTEBOOKS[3], *arguments, "-y", "{lr: 1e-4}", "-r", "run", "2027_01_06")
    assert code == 0 and re.search(r"step 4/4 +loss .* images/s .* left", text) and "2 x cpu" in text, text
    settings = fmlab.load(tmp_path / "2027_01_06").settings
    assert (settings.steps, settings.ema, settings.lr) == (4, 0, 1e-4)
    stored = (tmp_path / "out.ipynb").read_text()
    assert "plotly.v1+json" in stored and len(stored) < 1e6


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, value, message",
    [
        ("stepz", 2, "Did you mean 'steps'"),
        ("preset", "imagenet64", "image-net.org"),
        ("run", "2027_01_06", "with -r run"),
        ("data", "1.10", "with -r data"),
    ],
)
def test_a_bad_parameter_fails_before_any_work(tmp_path, name, value, message):
    code, text = papermill(tmp_path, NOTEBOOKS[3], "-p", name, value)
    assert code == 1 and message in text and not list(fmlab.files.home().iterdir())


@pytest.mark.slow
def test_the_training_cell_resumes_after_an_interrupt(tmp_path, monkeypatch):
    from jupyter_client.manager import run_kernel

    monkeypatch.setenv("PATH", f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}")
    cells = [cell.source for cell in nbformat.read(NOTEBOOKS[3], 4).cells if cell.cell_type == "code"]
    training_index = next(index for index, cell in enumerate(cells) if "fmlab.train(" in cell)
    interrupt_at_step_2 = """
import signal
viz.Monitor = lambda: lambda run: run.log()[-1]["step"] == 2 and signal.raise_signal(signal.SIGINT)
"""
    with run_kernel(cwd=tmp_path) as client:

        def execute_cell(source):
            return client.execute_interactive(source, timeout=300, stop_on_error=False)["content"]

        for cell in (cells[0], f"steps, net = 6, {TINY}", *cells[1:training_index], interrupt_at_step_2):
            assert execute_cell(cell)["status"] == "ok"
        assert execute_cell(cells[training_index])["ename"] == "Interrupted"
        (run_directory,) = (fmlab.files.home() / "outputs").iterdir()
        assert fmlab.load(run_directory).step == 3
        assert execute_cell(cells[training_index])["status"] == "ok"
    assert list(run_directory.parent.iterdir()) == [run_directory] and fmlab.load(run_directory).step == 6


@pytest.mark.slow
def test_a_headless_explorer_is_a_picture_and_a_broken_one_fails_the_run(tmp_path):
    cell = "import fmlab\nfmlab.explore(fmlab.Flow(lambda t, x: x / {}, fmlab.OTPath(), (2,)))"
    code, text = papermill(tmp_path, write_notebook(tmp_path / "in.ipynb", cell.format(1), cell.format(0)))
    assert code == 1 and "not finite" in text
    shown = next(c for c in nbformat.read(tmp_path / "out.ipynb", 4).cells if c.cell_type == "code").outputs
    assert list(shown[0].data) == ["image/png"]
