"""What Beam keeps in globals of the runner's process, and a DoFn expects to find in its own."""

import copy
from typing import Any, NamedTuple

from apache_beam.io.filesystem import FileSystem
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.options.value_provider import RuntimeValueProvider

from vacate_stages.transport import digests


class Settings(NamedTuple):
    runtime_options: Any
    file_system_options: Any
    file_systems: list[type]  # Beam finds a user's own among the subclasses that exist

    @classmethod
    def here(cls) -> "Settings":
        systems = [one for one in FileSystem.get_all_subclasses() if not one.__module__.startswith("apache_beam.")]
        options = FileSystems._pipeline_options
        if isinstance(options, PipelineOptions):
            options = copy.copy(options)
            options._all_options = {name: value for name, value in options._all_options.items() if _travels(value)}
        return cls(RuntimeValueProvider.runtime_options, options, list(filter(_travels, systems)))

    def install(self) -> None:
        if self.runtime_options is not None:
            RuntimeValueProvider.set_runtime_options(self.runtime_options)
        FileSystems.set_options(self.file_system_options)


def _travels(value: Any) -> bool:
    """The embedded runner never pickles these, so a step must run even if one cannot be pickled."""
    try:
        return value is None or bool(digests.of(value))
    except Exception:
        return False
