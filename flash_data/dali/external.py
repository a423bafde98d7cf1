"""DALI drops the last samples of an external source with `batch=False`, if they do not fill a batch."""

from __future__ import annotations

from typing import Any

from flash_data.support.optional import require


class SampleSources:
    """Watches those of one pipeline. Make it before the pipeline runs."""

    def __init__(self, pipeline: Any) -> None:
        self._batch_size = pipeline.max_batch_size
        groups = [group for group in pipeline._input_callbacks if not group.batch]
        # DALI's workers call these by a sample's number, so they can be asked here too.
        self._numbered = [group for group in groups if group.parallel]
        self._counted = []
        for group in groups:
            if not group.parallel:
                group.callback = _Counted(group.callback)
                self._counted.append(group.callback)

    def have_more_than(self, batches: int) -> bool:
        samples = batches * self._batch_size
        found = [source.samples > samples for source in self._counted]
        following = require("nvidia.dali.types", "dali").SampleInfo(samples, 0, batches, 0)
        for group in self._numbered:
            try:
                group.callback(following)
            except StopIteration:
                return False
            found.append(True)
        return bool(found) and all(found)


class _Counted:
    def __init__(self, callback: Any) -> None:
        self._callback, self.samples = callback, 0

    def __call__(self, *arguments: Any) -> Any:
        sample = self._callback(*arguments)
        self.samples += 1
        return sample
