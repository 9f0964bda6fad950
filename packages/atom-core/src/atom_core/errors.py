"""The errors that ATOM raises on purpose."""

NO_HEAD_REMEDY = "Serve it without speculation, or speculate with n-grams."
NO_VISION_ENCODER = "ATOM cannot take images with this checkpoint: it has no vision encoder. Serve it for text alone."


# Not a ValueError: vLLM builds its configs inside pydantic, which would rewrap one and bury the message.
class RefusalError(Exception):
    """ATOM will not go on. The message names the cause and the remedy, so a traceback would add nothing."""


class CheckpointError(RefusalError):
    """A checkpoint cannot be loaded. The message names the cause."""


class NoVisionEncoderError(CheckpointError):
    """A model that takes images was saved without its vision encoder. It still loads for text alone."""


class UnsupportedError(RefusalError):
    """A host was asked for something that ATOM does not do."""


class NoRoomError(RefusalError, MemoryError):
    """The cache does not fit the memory, or the context does not fit the cache."""


class IncompatibleHostError(RefusalError, RuntimeError):
    """The installed release of a host lacks, or has changed, something that ATOM relies on."""

    def __str__(self) -> str:
        return (
            f"ATOM cannot run in this host. {super().__str__()} "
            "Install the release that `atom doctor` lists as tested, or a newer ATOM."
        )


class UnavailableError(RefusalError, RuntimeError):
    """A back end does not take this device or dtype, or cannot start here."""


def cannot_load(cause: str, remedy: str = "Download or export the checkpoint again.") -> CheckpointError:
    """A refusal that names ATOM, since it is read among a host's own output."""
    return CheckpointError(f"ATOM cannot load this checkpoint: {cause}. {remedy}")
