"""How far a long run has come. Each step has a bar, unless the run shows one for them all."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 30.0


class RunProgress:
    """The progress of a run of `parts`, such as a leaderboard's checkpoints. Work in a part is counted in tokens."""

    def __init__(self, parts: int) -> None:
        self._parts, self._finished, self._began = parts, 0, time.monotonic()
        self._done, self._unit_cost, self._left = 0.0, dict[tuple[str, str], float](), dict[tuple[str, str], float]()
        self.part, self.task, self.step = "", "", "Preparing"

    def expect(self, task: str, step: str, count: float, tokens_each: float) -> None:
        self._unit_cost[task, step], self._left[task, step] = tokens_each, count * tokens_each

    def advance(self, count: int) -> None:
        if (key := (self.task, self.step)) in self._unit_cost:
            self._done += count * self._unit_cost[key]
            self._left[key] = max(0.0, self._left[key] - count * self._unit_cost[key])

    def expect_no_more(self) -> None:
        self._left = dict.fromkeys(self._left, 0.0)

    def finish_part(self) -> None:
        self._finished, self._done, self._unit_cost, self._left = self._finished + 1, 0.0, {}, {}
        self.task, self.step = "", "Preparing"

    @property
    def share(self) -> float:
        of_part = self._done / (self._done + sum(list(self._left.values()))) if self._done else 0.0
        return min(1.0, (self._finished + of_part) / self._parts)

    def status(self) -> str:
        share, taken = self.share, time.monotonic() - self._began
        left = f"about {tqdm.format_interval(taken * (1 - share) / share)} left" if share else "time left unknown"
        doing = ", ".join(filter(None, [self.part, self.task, self.step[:1].lower() + self.step[1:]]))
        return f"{tqdm.format_interval(taken)} so far, {left}: {doing}"


_shown: list[RunProgress] = []


@contextmanager
def overall_progress(parts: int = 1) -> Iterator[RunProgress]:
    """Show the whole run's progress: as one bar on a terminal, and otherwise as a log line now and then."""
    overall, over = RunProgress(max(1, parts)), threading.Event()
    with ExitStack() as undo:
        bar = undo.enter_context(tqdm(total=1, bar_format="{percentage:3.0f}%|{bar:20}| {desc}", disable=None))
        if not bar.disable and (logger := logging.getLogger("deconiep_lm_eval")).handlers:
            undo.enter_context(logging_redirect_tqdm([logger]))
        _hide_library_bars(undo)

        def show() -> None:
            if bar.disable:
                log.info(f"{overall.share:.0%} done, {overall.status()}")
            else:
                bar.n = overall.share
                bar.set_description_str(overall.status())

        def tick() -> None:
            while not over.wait(SECONDS_BETWEEN_LINES if bar.disable else 0.5):
                show()

        (ticker := threading.Thread(target=tick, daemon=True)).start()
        _shown.append(overall)
        try:
            yield overall
        finally:
            _shown.pop()
            over.set()
            ticker.join()
            bar.leave = False


def _hide_library_bars(undo: ExitStack) -> None:
    if (transformers := sys.modules.get("transformers.utils.logging")) and transformers.is_progress_bar_enabled():
        transformers.disable_progress_bar()
        undo.callback(transformers.enable_progress_bar)
    if (datasets := sys.modules.get("datasets")) and not datasets.are_progress_bars_disabled():
        datasets.disable_progress_bars()
        undo.callback(datasets.enable_progress_bars)


@contextmanager
def bytes_step(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar over bytes, or a line now and then where there is no terminal. Any thread may advance it."""
    seldom = {} if sys.stderr.isatty() else {"mininterval": SECONDS_BETWEEN_LINES, "delay": SECONDS_BETWEEN_LINES}
    with tqdm(desc=label, total=total, unit="B", unit_scale=True, **seldom) as bar:

        def advance(count: int) -> None:
            with bar.get_lock():
                bar.update(count)

        yield advance


@contextmanager
def step(label: str, total: int, done: int = 0, hidden: bool = False) -> Iterator[Callable[..., None]]:
    """Show one step's progress. Yields `advance(count, **figures)`; the figures appear on the step's bar."""
    with tqdm(desc=label, total=total, initial=done, disable=hidden or not total or bool(_shown)) as bar:
        if total and _shown:
            _shown[-1].step = label

        def advance(count: int = 1, **figures: str) -> None:
            if _shown:
                _shown[-1].advance(count)
            else:
                bar.set_postfix(figures, refresh=False)
                bar.update(count)

        yield advance
