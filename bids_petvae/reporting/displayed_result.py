"""The ``repr``, notebook display and ``plot`` method that every result of a study shares."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from bids_petvae.errors import UsageError

if TYPE_CHECKING:
    from bids_petvae.reporting.rendered_figure import RenderedFigure

_MAX_VALUE_LENGTH = 60


@dataclass(frozen=True)
class ResultDisplay:
    """What the report says and shows about a result.

    Attributes
    ----------
    findings
        Sentences, starting with the main one.
    figure_loaders
        A function that returns each figure, by its name in ``group/figures``.
    """

    title: str
    findings: Sequence[str] = ()
    figure_loaders: Mapping[str, Callable[[], RenderedFigure]] = field(default_factory=dict)


class DisplayedResult:
    """The base class of the dataclasses that ``Study`` returns."""

    _display = ResultDisplay("")

    def __init_subclass__(cls) -> None:
        # @dataclass generates a __repr__ unless the class itself defines one.
        cls.__repr__ = DisplayedResult.__repr__  # type: ignore[method-assign]

    def attach_display(self, display: ResultDisplay) -> Self:
        """Give this result, which can be frozen, its ``display``, and return the result."""
        object.__setattr__(self, "_display", display)
        return self

    @property
    def findings(self) -> list[str]:
        """The report's sentences about this result, starting with the main one."""
        return list(self._display.findings)

    @property
    def figure_names(self) -> list[str]:
        """The names that ``plot`` takes."""
        return list(self._display.figure_loaders)

    def plot(self, name: str | None = None) -> RenderedFigure:
        """Return the report's figure ``name``, by default the first of ``figure_names``."""
        loaders = self._display.figure_loaders
        name = name or next(iter(loaders), "")
        if name not in loaders:
            message = "This result has no figure. Its findings say why."
            if loaders:
                message = f"This result has no figure {name!r}. Choose from {', '.join(loaders)}."
            raise UsageError(message, code="unknown_figure")
        return loaders[name]()

    def __repr__(self) -> str:
        lines = [": ".join([type(self).__name__, *self.findings[:1]])]
        lines += [f"  .{name}: {summary}" for name, summary in self._summarize_members().items()]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        from bids_petvae.reporting.pages import render_template  # imports Jinja

        return render_template(
            "result.html",
            title=self._display.title or type(self).__name__,
            findings=self.findings,
            members=self._summarize_members(),
        )

    def _summarize_members(self) -> dict[str, str]:
        """Describe each field that has a value, and the figures."""
        values = {item.name: getattr(self, item.name) for item in fields(self)}  # type: ignore[arg-type]
        members = {
            name: _summarize_value(value) for name, value in values.items() if value is not None
        }
        if self.figure_names:
            members["plot(name)"] = ", ".join(self.figure_names)
        return members


def _summarize_value(value: Any) -> str:
    if isinstance(value, pd.DataFrame):
        return f"DataFrame, {value.shape[0]} rows x {value.shape[1]} columns"
    if isinstance(value, float):
        return f"{value:.3g}"
    if isinstance(value, Sized) and not isinstance(value, str):
        is_short = len(value) <= _MAX_VALUE_LENGTH and len(repr(value)) <= _MAX_VALUE_LENGTH
        return repr(value) if is_short else f"{type(value).__name__} of length {len(value)}"
    text = repr(value)
    return text if len(text) <= _MAX_VALUE_LENGTH else type(value).__name__
