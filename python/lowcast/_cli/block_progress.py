"""Shows the blocks that are done and the time left: as a bar on a terminal, or else as lines."""

import time
from datetime import timedelta

from rich.progress import BarColumn, Progress, TextColumn

from lowcast._cli import terminal

# The stages that count something else than blocks.
_UNITS = {"choosing": "input"}


class BlockProgress:
    """An `on_block`. rich's own estimate forgets its speed when a block takes over 30 seconds."""

    def __init__(self, unit: str = "block", seconds_per_line: float = 10) -> None:
        self._unit = unit
        self._console = terminal.console(stderr=True)
        self._seconds_per_line = seconds_per_line
        self._bar: Progress | None = None
        self._stage = ""
        self._first_block, self._started, self._logged = 0, 0.0, 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        is_new = stage != self._stage
        if is_new:
            self._stage, self._first_block, self._started = stage, done, now
        unit = _UNITS.get(stage, self._unit)
        text = f"{stage.capitalize()}: {done:,} of {terminal.counted(total, unit)}"
        if self._first_block < done < total:
            seconds = (now - self._started) / (done - self._first_block) * (total - done)
            text += f", about {timedelta(seconds=round(seconds))} left"
        if self._console.is_terminal:
            self._draw(text, done, total)
        elif is_new or now - self._logged >= self._seconds_per_line:
            self._logged = now
            self._console.print(text)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _draw(self, text: str, done: int, total: int) -> None:
        if self._bar is None:
            columns = BarColumn(20), TextColumn("{task.description}")
            self._bar = Progress(*columns, console=self._console, transient=True)
            self._bar.add_task(text)
            self._bar.start()
        self._bar.update(
            self._bar.task_ids[0], description=text, completed=done, total=total, refresh=True
        )
        if done == total:
            self.close()  # Another bar may follow.
