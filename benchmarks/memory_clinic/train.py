"""Train a model with the group workflow, without its participant reports and analyses.

python train.py BIDS_DIR OUTPUT_DIR OPTIONS_JSON

This script uses only documented names, so it also runs under an earlier release.
"""

import json
import sys

from bids_petvae.workflows.group import init_group_wf


def main() -> None:
    """Run the workflow's preprocessing and training nodes in this process."""
    bids_directory, output_directory, options = sys.argv[1:]
    workflow = init_group_wf(
        bids_dir=bids_directory, output_dir=output_directory, options=json.loads(options)
    )
    unused_names = ("score_wf", "analyse_wf", "outputnode")
    workflow.remove_nodes([workflow.get_node(name) for name in unused_names])
    workflow.base_dir = f"{output_directory}/.work"
    workflow.run("Linear")


if __name__ == "__main__":
    main()
