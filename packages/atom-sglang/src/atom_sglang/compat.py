"""Everything that differs between the supported versions of SGLang."""

from importlib.metadata import version

from packaging.specifiers import SpecifierSet

SUPPORTED = SpecifierSet(">=0.5.23,<0.5.24")


def check_version() -> None:
    if not SUPPORTED.contains(version("sglang"), prereleases=True):
        raise RuntimeError(
            f"atom-sglang supports SGLang {SUPPORTED}, but {version('sglang')} is installed. "
            "Install a supported version, or set ATOM_DISABLE_SGLANG_PLUGIN=1."
        )
