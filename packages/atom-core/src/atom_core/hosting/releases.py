"""The releases of each host that ATOM is tested with. No other code asks a host for its version."""

import logging
from dataclasses import dataclass
from importlib.metadata import version

from packaging.version import Version

from atom_core.errors import IncompatibleHostError
from atom_core.hosting import patching


@dataclass(frozen=True)
class Releases:
    """The oldest and the newest release of one host that the tests run on."""

    host: str
    distribution: str
    oldest: str
    tested: str

    @property
    def installed(self) -> Version:
        return Version(version(self.distribution))

    @property
    def is_newer(self) -> bool:
        """Whether the installed release came after the tested one. It then serves only after a check at start."""
        return self.installed.release > Version(self.tested).release

    def expects(self, target: str) -> bool:
        """For a patch's target that only older releases lack. In a newer one, its absence must not pass unnoticed."""
        return self.is_newer or patching.exists(target)

    def require_oldest(self) -> None:
        if self.installed.release < Version(self.oldest).release:
            raise IncompatibleHostError(f"{self.host} {self.installed} is older than {self.oldest}.")

    def failed_check(self, fault: str) -> IncompatibleHostError:
        """The refusal of a newer release whose answers are not ATOM's."""
        return IncompatibleHostError(f"{self.host} {self.installed} failed the check at start. {fault}")

    def warn_of_newer(self, logger: logging.Logger) -> None:
        """Call this once, after the check at start has passed."""
        logger.warning(
            "%s %s is newer than %s, which ATOM is tested with. ATOM has checked it, and will serve.",
            self.host,
            self.installed,
            self.tested,
        )

    def warn_of_newer_on_gpu(self, logger: logging.Logger) -> None:
        """The check at start runs only on a CPU, so on a GPU a newer release keeps its own models."""
        logger.warning(
            "ATOM is leaving %s %s as it is, because on a GPU it runs only in releases up to %s.",
            self.host,
            self.installed,
            self.tested,
        )


VLLM = Releases("vLLM", "vllm", oldest="0.30.0", tested="0.36.0")
SGLANG = Releases("SGLang", "sglang", oldest="0.5.23", tested="1.0.1")
