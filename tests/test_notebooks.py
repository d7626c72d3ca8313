"""Run the notebooks in JupyterLab with external requests blocked, and on other data sets."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sage.all
from conftest import skip_missing_dependency
from sage.repl.preparse import preparse

from sage_svm import NewCategoryWarning

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},  # also render off-screen cells
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}

RUN_ALL_CELLS_JS = """async () => {
    await jupyterapp.restored;
    const panel = jupyterapp.shell.currentWidget;
    await panel.sessionContext.ready;
    await panel.sessionContext.session.kernel.info;
    await jupyterapp.commands.execute('notebook:run-all-cells');
    return panel.model.toJSON().cells;
}"""
FIND_RAW_LATEX_JS = """() => {
    const copy = document.querySelector('.jp-Notebook').cloneNode(true);
    copy.querySelectorAll('mjx-container, code, pre, style, .cm-editor').forEach(e => e.remove());
    return copy.textContent.match(/(\\\\[a-z(\\[]|\\$).{0,40}/g) || [];
}"""
COUNT_COLOURS_JS = """canvas => {
    const copy = Object.assign(document.createElement('canvas'), {width: 400, height: 200});
    const context = copy.getContext('2d');
    context.drawImage(canvas, 0, 0, 400, 200);
    return new Set(new Uint32Array(context.getImageData(0, 0, 400, 200).data.buffer)).size;
}"""


@pytest.fixture(scope="module")
def server_url(tmp_path_factory):
    """Start JupyterLab on a copy of the notebooks and yield its base URL."""
    root_directory = tmp_path_factory.mktemp("jupyterlab")
    shutil.copytree(NOTEBOOKS[0].parent, root_directory / "lessons")
    for name, values in SETTINGS.items():
        file = root_directory / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(values))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    directory_variables = ("JUPYTERLAB_WORKSPACES_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR")
    environment = {name: str(root_directory / name) for name in directory_variables}
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"),
        *("--IdentityProvider.token=lessons", "--expose-app-in-browser"),
        "--LabApp.extension_manager=readonly",
    ]
    with (root_directory / "log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            cwd=root_directory / "lessons",
            env=os.environ
            | environment
            | {"JUPYTERLAB_SETTINGS_DIR": str(root_directory / "settings")},
            stdout=log,
            stderr=log,
        )
    try:
        for _ in range(600):
            assert server.poll() is None, (root_directory / "log").read_text()
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/"
    finally:
        server.terminate()
        server.wait(60)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable:
        skip_missing_dependency("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=executable, args=["--enable-unsafe-swiftshader"]
        )


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_renders_formulas_and_plots_offline(browser, server_url, notebook, tmp_path):
    from playwright.sync_api import expect

    page, blocked_urls = browser.new_page(viewport={"width": 1100, "height": 900}), []
    page.set_default_timeout(120_000)
    page.context.route(
        lambda url: not url.startswith(server_url),
        lambda route: (blocked_urls.append(route.request.url), route.abort()),
    )
    page.goto(f"{server_url}doc/tree/{notebook.name}?token=lessons")
    page.wait_for_selector(".jp-Notebook .jp-Cell")
    cells = page.evaluate(RUN_ALL_CELLS_JS)
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert not [
        output
        for output in outputs
        if output["output_type"] == "error" or output.get("name") == "stderr"
    ]
    assert all(cell["execution_count"] for cell in cells if cell["cell_type"] == "code")

    mime_bundles = [output.get("data", {}) for output in outputs]
    html_outputs = ["".join(data.get("text/html", "")) for data in mime_bundles]
    scenes = [text for text in html_outputs if "<iframe" in text]
    formula_count = sum(
        text.count("\\(") + text.count("\\[") for text in html_outputs if text not in scenes
    )
    mathjax_elements = page.locator(".jp-OutputArea mjx-container")
    expect(mathjax_elements).to_have_count(formula_count, timeout=120_000)
    assert formula_count and page.evaluate(FIND_RAW_LATEX_JS) == []
    assert page.locator("mjx-merror, mjx-container [style*='color: red']").count() == 0

    slider_count = sum(".explore()" in "".join(cell["source"]) for cell in cells)
    images = page.locator(".jp-OutputArea img")
    image_count = sum("image/png" in data for data in mime_bundles)
    expect(images).to_have_count(image_count + slider_count, timeout=120_000)
    assert image_count and min(images.evaluate_all("all => all.map(e => e.naturalWidth)")) > 300
    for index in range(len(scenes)):
        frame = page.frame_locator(".jp-OutputArea iframe").nth(index)
        assert frame.locator("canvas").evaluate(COUNT_COLOURS_JS) > 100
        expect(frame.locator("#key")).to_contain_text("support vectors")
    assert len(scenes) == notebook.name.startswith("4") and not blocked_urls

    height = page.evaluate("document.querySelector('.jp-WindowedPanel-outer').scrollHeight")
    page.set_viewport_size({"width": 1100, "height": height + 100})
    page.evaluate("document.querySelector('.jp-WindowedPanel-outer').scrollTop = 0")
    page.screenshot(path=tmp_path / "notebook.png")  # for inspection; set --basetemp
    page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
    page.close()


def run_first_notebook(data_expression, output_directory):
    """Run the notebook on ``data_expression``, render each output, and return the score."""
    namespace = dict(vars(sage.all))
    for cell in json.loads(NOTEBOOKS[0].read_text())["cells"]:
        if cell["cell_type"] == "code":
            source = "".join(cell["source"]).replace("blobs(100)", data_expression)
            *lines, last_line = preparse(source).splitlines()
            with warnings.catch_warnings(action="ignore", category=NewCategoryWarning):
                exec("\n".join(lines), namespace)
                cell_result = eval(last_line, namespace)
            if hasattr(cell_result, "_build_sections"):
                assert "<table" in cell_result._repr_html_()
            elif hasattr(cell_result, "show"):
                file_name = "a.html" if hasattr(cell_result, "threejs_repr") else "a.png"
                cell_result.save(str(output_directory / file_name))
    assert len(cell_result) == len(namespace["pair"].support()) > 0
    return namespace["model"].score(*namespace["test"])


@pytest.mark.parametrize(
    ("feature_count", "class_count"), [(1, 2), (2, 3), (3, 2), (3, 4), (40, 3)]
)
def test_first_notebook_supports_other_data_shapes(feature_count, class_count, tmp_path):
    class_indices = np.arange(60) % class_count
    X = np.random.default_rng(0).normal(size=(60, feature_count)) + 5 * class_indices[:, None]
    frame = pd.DataFrame(X * 10.0 ** (np.arange(feature_count) % 5)).add_prefix("column ")
    frame.assign(label=[f"kind {index}" for index in class_indices]).to_csv(
        tmp_path / "d.csv", index=False
    )
    assert run_first_notebook(f"read_data('{tmp_path}/d.csv')", tmp_path) > 0.9


def test_first_notebook_supports_categorical_and_missing_values(shared, tmp_path):
    file = shared / "data" / "tables" / "penguins.csv"
    assert run_first_notebook(f"read_data('{file}', 'species', missing='impute')", tmp_path) > 0.95
