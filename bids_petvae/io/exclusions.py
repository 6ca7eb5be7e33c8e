"""Read an ``--exclude`` file, and exclude the PET files that it lists."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from bids_petvae.errors import DataError
from bids_petvae.io import identifiers, tables
from bids_petvae.io.entities import LABEL, format_truncated_list, get_source_name
from bids_petvae.io.layouts import RAW, PetFile

LISTED_REASON_PREFIX = "listed in --exclude: "
_ENTITY = rf"[a-z]+-{LABEL}"
_ENTRY = re.compile(rf"(?P<participant>[\w+.-]+?)(?P<entities>(_{_ENTITY})*)")


class Exclusion(NamedTuple):
    """One entry, as written. ``entities`` has its ``key-label`` pairs after the participant.

    ``relative_path`` is from a table's ``file`` column, and restricts the entry to that raw file.
    """

    row_number: int
    participant: str
    entities: tuple[str, ...] = ()
    visit_label: str | None = None
    relative_path: str | None = None

    @property
    def name(self) -> str:
        """The participant and the entities."""
        return "_".join([self.participant, *self.entities])

    def __str__(self) -> str:
        return " ".join(filter(None, [self.name, self.visit_label]))


def read_exclusions(path: Path) -> list[Exclusion]:
    """Read ``path``: an entry or table row per line, or a table with a scan or participant key."""
    content = tables.read_content(path, str(path))
    key_columns = ["scan", *identifiers.PARTICIPANT_COLUMNS]
    parsed_tables = tables.parse_tables(content, key_columns, str(path))
    if not parsed_tables:
        key_columns = ["file"]
        parsed_tables = tables.parse_tables(content, key_columns, str(path))
    exclusions = []
    if not parsed_tables:
        for row_number, line in enumerate(tables.iterate_lines(content), 1):
            if text := tables.strip_text(line.partition("#")[0]).strip('",;'):
                exclusions.append(_parse_line(text, path, row_number))
        return exclusions
    table = tables.get_only_table(parsed_tables, str(path))
    visit_columns = identifiers.find_visit_columns(table.columns)
    for row_number, row in table.rows:
        text = next(filter(None, (table.get_cell(row, column) for column in key_columns)), "")
        exclusion = _parse_entry(text, path, row_number)
        if visit_columns and not exclusion.entities:
            exclusion = exclusion._replace(visit_label=table.get_cell(row, visit_columns[0]))
        exclusions.append(exclusion._replace(relative_path=table.get_cell(row, "file")))
    return exclusions


def _parse_line(text: str, path: Path, row_number: int) -> Exclusion:
    """Parse one entry, or a row without its header whose first cell is ``sub-...``."""
    first_cell, *other_cells = _split_row(text)
    if not other_cells or not first_cell.startswith(("sub-", "subjects/sub-")):
        return _parse_entry(text, path, row_number)
    exclusion = _parse_entry(first_cell, path, row_number)
    for cell in other_cells:
        other = _match_entry(cell, row_number) if cell.startswith("sub-") else None
        if other and other.name not in (exclusion.name, exclusion.participant):
            raise _create_entry_error(text, path, row_number)
    if exclusion.entities:
        return exclusion
    visit_labels = [cell for cell in other_cells if cell.startswith("ses-")]
    if identifiers.parse_visit_months(other_cells[0]) is not None:
        visit_labels.append(other_cells[0])
    if visit_labels:
        return exclusion._replace(visit_label=visit_labels[0])
    # A single further word may be a second participant or an unknown visit label.
    if "\t" in text and (len(other_cells) > 1 or " " in other_cells[0]):
        return exclusion
    raise _create_entry_error(text, path, row_number)


def _split_row(text: str) -> list[str]:
    cells = text.split("\t") if "\t" in text else re.split(r"[\s,;]+", text)
    return [cell.strip(' "') for cell in cells if cell.strip()] or [text]


def _match_entry(text: str, row_number: int) -> Exclusion | None:
    name = text.rpartition("/")[2] if "_" in text else text.strip("/").replace("/", "_")
    entry = _ENTRY.fullmatch(re.sub(r"_pet(\.nii|\.nii\.gz)?$", "", name))
    if entry is None:
        return None
    entities = get_source_name(f"{entry['entities']}_pet").split("_")
    return Exclusion(row_number, entry["participant"], tuple(filter(None, entities)))


def _parse_entry(text: str, path: Path, row_number: int) -> Exclusion:
    exclusion = _match_entry(text, row_number)
    if exclusion is None:
        raise _create_entry_error(text, path, row_number)
    return exclusion


def _create_entry_error(text: str, path: Path, row_number: int) -> DataError:
    excerpt = "the text" if tables.UNDECODABLE in text else repr(text[:80])
    return DataError(
        f"{path}, row {row_number}: {excerpt} is not a subject, a visit or a scan. Write one "
        "per line, in UTF-8, such as sub-01 or sub-01_ses-M00; a comment starts with #.",
        code="invalid_exclusion",
        path=path,
        row_number=row_number,
    )


def apply_exclusions(
    files: Sequence[PetFile], path: Path, participant_ids: Collection[str]
) -> None:
    """Exclude the ``files`` that ``path`` lists, and reject an entry that matches nothing.

    ``participant_ids`` has every participant of the dataset, including unselected ones.
    """
    files_by_participant = defaultdict(list)
    for file in files:
        files_by_participant[f"sub-{file.entities['sub']}"].append(file)
    exclusions = read_exclusions(path)
    matches = identifiers.match_participants(
        (exclusion.participant for exclusion in exclusions),
        {*participant_ids, *files_by_participant},
        column=None,
    )
    unmatched = []
    for exclusion in exclusions:
        participant_id = matches.get(exclusion.participant)
        candidates = files_by_participant.get(participant_id or "", [])
        listed_files = [file for file in candidates if _is_listed(file, exclusion)]
        exact_files = [
            file
            for file in listed_files
            if file.tool == RAW and file.relative_path == exclusion.relative_path
        ]
        for file in exact_files or listed_files:
            file.exclude(f"{LISTED_REASON_PREFIX}{exclusion}")
        if participant_id is None or (candidates and not listed_files):
            unmatched.append(f"{exclusion} (row {exclusion.row_number})")
    if unmatched:
        raise DataError(
            f"--exclude {path}: {format_truncated_list(unmatched)} match no participant or PET "
            "file, or more than one participant. Write each as in the dataset, such as "
            f"{files[0].name}, or remove it.",
            code="unmatched_exclusion",
            path=path,
            entries=unmatched,
        )


def _is_listed(file: PetFile, exclusion: Exclusion) -> bool:
    if exclusion.visit_label:
        session_ids = [f"ses-{file.entities['ses']}"] if "ses" in file.entities else []
        months = identifiers.parse_visit_months(exclusion.visit_label)
        return bool(
            identifiers.match_sessions([exclusion.visit_label], session_ids)
            or identifiers.find_session_at_month(months, session_ids)
        )
    stored_name = get_source_name(file.relative_path.rpartition("/")[2])
    aliases = [file.name, stored_name, *(source.name for source in file.sources)]
    return any(set(exclusion.entities) <= set(alias.split("_")) for alias in aliases)
