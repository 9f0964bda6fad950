"""The errors that ATOM raises on purpose."""

NO_HEAD_REMEDY = "Serve it without speculation, or speculate with n-grams."
NO_TOWER = "ATOM cannot take images with this checkpoint: it has no vision tower. Serve it for text alone."


# Not a ValueError: vLLM builds its configs inside pydantic, which would rewrap one and bury the message.
class CheckpointError(Exception):
    """A checkpoint cannot be loaded. The message names the cause."""


class NoTowerError(CheckpointError):
    """A model that takes images was saved without its vision tower. It still loads for text alone."""


class UnsupportedError(Exception):
    """A host was asked for something that ATOM does not do. Not a ValueError, which hosts' validators would rewrap."""


class UnavailableError(RuntimeError):
    """A back end does not take this device or dtype, or cannot start here."""


def cannot_load(cause: str, remedy: str = "Download or export the checkpoint again.") -> CheckpointError:
    """A refusal that names ATOM, since it is read among a host's own output."""
    return CheckpointError(f"ATOM cannot load this checkpoint: {cause}. {remedy}")
