"""The base of our task classes."""

from typing import Any

from lm_eval.api.task import ConfigurableTask


class FreshTask(ConfigurableTask):
    """A task whose items come from files that the user may change between runs."""

    def build_all_requests(self, **options: Any) -> None:
        # --cache_requests keys on the task's name alone, and would serve the old file's items.
        super().build_all_requests(**{**options, "cache_requests": False})
