# shellcheck shell=bash disable=SC2034
# Sourced by the test_*.sh scripts: a scratch directory in TMPDIR, the arguments of a small run,
# and assertions on its outputs.

repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
scratch=$(mktemp -d)
chmod 755 "$scratch"
mkdir --mode 777 "$scratch/user"
remove_scratch() { if [[ -n ${KEEP:-} ]]; then echo "Kept $scratch"; else rm -rf "$scratch"; fi; }
trap remove_scratch EXIT

simulate_arguments=(--subjects 24 --visits 1 --voxel-size 4 --plain-anatomy)
group_arguments=(--resolution 4 --split 50/20/30 --epochs 2)

print_step() { printf '\n== %s\n' "$*"; }

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

require_commands() {
  local program
  for program; do command -v "$program" > /dev/null || fail "$program is not on PATH"; done
}

run_offline() { unshare --net --map-current-user "$@"; }

run_unprivileged() {
  local prefix=()
  ((EUID == 0)) && prefix=(setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups)
  (cd "$scratch/user" && HOME=$PWD APPTAINER_TMPDIR=$PWD SINGULARITY_TMPDIR=$PWD "${prefix[@]}" "$@")
}

# Directory modification times are included, which detects a file that was created and removed.
list_file_states() { find "$@" -printf '%p %y %s %T@\n' | sort; }

snapshot_directories() {
  snapshot_paths=("$@")
  list_file_states "${snapshot_paths[@]}" > "$scratch/snapshot"
}

assert_directories_unchanged() {
  list_file_states "${snapshot_paths[@]}" | diff "$scratch/snapshot" - || fail "the run modified ${snapshot_paths[*]}"
  echo "Unchanged: ${snapshot_paths[*]}"
}

# assert_group_outputs OUTPUT_DIR
assert_group_outputs() {
  local file scan_count
  for file in group.html group/{model/model.json,associations.tsv,classification.tsv}; do
    [[ -s $1/$file ]] || fail "$1/$file is missing"
  done
  scan_count=$(($(wc -l < "$1/group/latents.tsv") - 1))
  ((scan_count == 24)) || fail "$1/group/latents.tsv has $scan_count scans; expected 24"
}

get_first_subject() {
  local subjects=("$1"/sub-*/)
  basename "${subjects[0]}"
}
