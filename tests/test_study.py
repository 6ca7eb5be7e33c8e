"""The Python interface, and the workflows nested in another nipype workflow."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from bids import BIDSLayout, BIDSLayoutIndexer
from nipype import Function, Node, Workflow

from bids_petvae import Study, resources
from bids_petvae.errors import UsageError
from bids_petvae.study import FitResult
from bids_petvae.workflows.group import init_group_wf
from bids_petvae.workflows.participant import init_participant_wf
from tests.runs import compute_result_digests, copy_subjects, read_group_table
from tools.draw_workflow import GRAPH_PATH, build_graph_source

MANUAL_PATH = Path(__file__).parents[1] / "docs" / "python.md"


@pytest.mark.validation
def test_manual_example_runs(small_bids_directory, small_output_directory, tmp_path, monkeypatch):
    code = re.search(r"```python\n(.*?)```", MANUAL_PATH.read_text(), re.S)[1]
    fast_options = (
        f"derivatives={str(small_output_directory)!r}, split='50/20/30', epochs=1, "
        "permutations=19, nprocs=1"
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bids").symlink_to(small_bids_directory)
    namespace = {}
    exec(code.replace("resolution=4", fast_options), namespace)
    assert len(namespace["scans"].images) == len(namespace["fit"].latents) == 26
    stored_table = read_group_table(tmp_path / "out", "agreement").drop(columns="model_id")
    pd.testing.assert_frame_equal(namespace["glm"].agreement, stored_table, rtol=1e-5)
    assert namespace["t_map"].shape == next(iter(namespace["scans"].images.values())).shape
    assert [Path(file).name.split("_")[2:5] for file in namespace["files"]] == [
        ["contrast-z0", "desc-observed", "stat-t"]
    ]
    assert "Brain maps" in namespace["report_path"].read_text()
    written_png = tmp_path / "out/group/figures/glm-observed.png"
    assert namespace["glm"].plot("glm-observed").png == written_png.read_bytes()
    for name, figure_name in (("scans", "registration"), ("fit", "training")):
        assert namespace[name].plot().png == written_png.with_stem(figure_name).read_bytes()
    for name in ("study", "scans", "fit", "glm"):
        assert len(repr(namespace[name])) < 1000
    layout = namespace["study"].layout()
    assert (
        len(layout.get(subject="0001", desc="preproc", tracer="18FFDG", extension=".nii.gz")) == 1
    )


def test_study_selects_only_files_of_layout(small_bids_directory, tmp_path):
    bids_directory = copy_subjects(
        small_bids_directory, tmp_path / "bids", ["sub-0001", "sub-0002"]
    )
    indexer = BIDSLayoutIndexer(validate=False, ignore=[re.compile("sub-0002")])
    layout = BIDSLayout(bids_directory, validate=False, indexer=indexer)
    scans = Study(layout, tmp_path / "out", resolution=8).preprocess().scans
    assert list(scans.status) == ["used", "excluded"]


def test_study_rejects_invalid_option(small_bids_directory, tmp_path):
    for options, expected_text in (
        ({"resolutoin": 4}, "resolutoin"),
        ({"epochs": 0}, "at least 1"),
    ):
        with pytest.raises(UsageError, match=expected_text):
            Study(small_bids_directory, tmp_path, **options)


def test_group_level_rejects_windows(small_bids_directory, tmp_path, monkeypatch):
    study = Study(small_bids_directory, tmp_path / "out", nprocs=1)
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="WSL or Docker") as error:
        patch.setattr(sys, "platform", "win32")
        study.report()
    assert error.value.code == "unsupported_platform"


@pytest.mark.parametrize("name", ["preprocess", "fit", "analyse", "report", "layout", "settings"])
def test_study_method_signature_can_be_inspected(name):
    assert "self" in inspect.signature(getattr(Study, name)).parameters


def test_study_signature_can_be_inspected():
    assert list(inspect.signature(Study).parameters) == ["dataset", "output_dir", "options"]
    assert list(inspect.signature(FitResult).parameters) == ["model", "clinical", "latents"]


def test_count_usable_cpus_respects_quota(monkeypatch):
    monkeypatch.setattr("joblib.externals.loky.backend.context._cpu_count_cgroup", lambda _: 1)
    assert resources.count_usable_cpus() == 1


@pytest.mark.validation
def test_script_without_main_guard_runs_once(small_bids_directory, tmp_path):
    bids_directory = copy_subjects(
        small_bids_directory, tmp_path / "bids", [f"sub-000{number}" for number in range(1, 7)]
    )
    script = tmp_path / "script.py"
    script.write_text(
        "from bids_petvae import Study\nprint('started')\n"
        f"study = Study({str(bids_directory)!r}, 'out', resolution=8, nprocs=2)\n"
        "print(len(study.preprocess().images))"
    )
    process = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert (process.stdout.split(), process.stderr) == (["started", "6"], "")


@pytest.mark.validation
def test_workflows_run_inside_outer_workflow(
    small_bids_directory, small_output_directory, tmp_path
):
    def count_files(files):
        return len(files)

    options = {"resolution": 6, "split": "50/20/30", "epochs": 2, "analysis": ["associations"]}
    output_directory = tmp_path / "out"
    options = options | {"nprocs": 1, "inner_folds": 0}
    for inner, expected in (
        (
            init_participant_wf(
                bids_dir=small_bids_directory,
                output_dir=output_directory,
                options=options | {"participant_label": ["0001"]},
            ),
            1,
        ),
        (
            init_group_wf(
                bids_dir=small_bids_directory, output_dir=output_directory, options=options
            ),
            26,
        ),
    ):
        counter = Node(Function(function=count_files, output_names="count"), name="counter")
        outer = Workflow("outer", base_dir=tmp_path)
        outer.connect(inner, "outputnode.preprocessed", counter, "files")
        (counter_node,) = (node for node in outer.run() if node.name == "counter")
        assert counter_node.result.outputs.count == expected
    assert compute_result_digests(output_directory) == compute_result_digests(
        small_output_directory
    )


def test_manual_graph_matches_workflow():
    node_labels = set(re.findall(r"<text[^>]*>([^<]+)</text>", GRAPH_PATH.read_text()))
    assert node_labels == set(re.findall(r'label="([^"]+)"', build_graph_source()))
