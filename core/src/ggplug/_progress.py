"""A progress bar on stderr."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

Report = Callable[[int, int], None]
"""Takes the work that is done, and the total."""


@contextmanager
def progress_bar(title: str, shown: bool, *, in_bytes: bool = False) -> Iterator[Report]:
    """It appears at the first report, so work that turns out to be quick shows nothing."""
    with ExitStack() as owned:

        @cache
        def bar() -> Report:
            from rich import progress
            from rich.console import Console

            display = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                console=Console(stderr=True),
                redirect_stdout=False,
            )
            task = owned.enter_context(display).add_task(title)
            return lambda done, total: display.update(task, completed=done, total=total)

        yield lambda done, total: bar()(done, total) if shown else None
