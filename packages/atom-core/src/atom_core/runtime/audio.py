"""What a host must know of a model's audio, and the rules by which a transcript is written."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from atom_core.runtime.sampling import BANNED_BELOW

NO_AUDIO = "ATOM needs a recording for every prompt of this model. Send one to /v1/audio/transcriptions."


class AudioWindow(NamedTuple):
    """What an audio encoder takes at a time: a spectrogram of one size, as its feature extractor makes."""

    num_bins: int
    num_frames: int
    length: int
    """The rows of its encoding, and so of each cache of the kind "cross"."""

    def test_features(self) -> torch.Tensor:
        """The same noise in every process, for a check at start."""
        return torch.randn(self.num_bins, self.num_frames, generator=torch.Generator().manual_seed(0))

    def refusal(self, features: object) -> str | None:
        """Why the encoder does not take these features, if it does not."""
        if not isinstance(features, torch.Tensor):
            return NO_AUDIO
        if features.shape != (self.num_bins, self.num_frames) or not features.is_floating_point():
            return (
                f"ATOM needs audio features of {self.num_bins} bins by {self.num_frames} frames, and got "
                f"{list(features.shape)}. Use the checkpoint's own feature extractor, with its own settings."
            )
        if not features.isfinite().all():
            return "ATOM got a recording whose samples are not finite, or are far too loud. Send one within -1 and 1."
        return None


@dataclass(frozen=True)
class TranscriptRules:
    """Which tokens may come next in a transcript (Radford et al., 2022).

    The vocabulary has the text, `end_of_text`, the tokens of a header up to `no_timestamps`, and then the timestamps.
    A header begins with `start`, and names the language and the task.
    """

    end_of_text: int
    start: int
    no_timestamps: int
    suppressed: Sequence[int]
    suppressed_at_first: Sequence[int]

    def apply(self, scores: NDArray[np.float32], tokens: NDArray[np.int32]) -> None:
        """Bans some of the `scores` of the token after `tokens`, unless the request allows no others."""
        starts = np.flatnonzero(tokens == self.start)
        if not len(starts):
            return
        own = tokens[starts[-1] :]
        in_header = (own > self.end_of_text) & (own <= self.no_timestamps)
        transcript = own[~in_header]
        has_timestamps = self.no_timestamps not in own
        if has_timestamps and not len(transcript):  # the model is still choosing its header
            return
        ruled = scores.copy()
        ruled[list(self.suppressed)] = -np.inf
        if has_timestamps:
            self._order_timestamps(ruled, transcript)
        elif not len(transcript):
            ruled[list(self.suppressed_at_first)] = -np.inf
        if ruled.max() > BANNED_BELOW:
            scores[:] = ruled

    def _order_timestamps(self, scores: NDArray[np.float32], transcript: NDArray[np.int32]) -> None:
        """Each segment of text lies between two timestamps, and time never runs backwards."""
        first_timestamp = self.no_timestamps + 1
        is_timestamp = transcript >= first_timestamp
        has_closed = len(transcript) > 1 and is_timestamp[-1] and not is_timestamp[-2]
        scores[self.no_timestamps] = -np.inf
        if is_timestamp[-1] and not has_closed:
            scores[first_timestamp:] = -np.inf
            return
        if has_closed:
            scores[: self.end_of_text] = -np.inf
        if is_timestamp.any():
            latest = transcript[is_timestamp][-1]
            scores[first_timestamp : latest if has_closed else latest + 1] = -np.inf
        others, timestamps = np.split(scores, [first_timestamp])
        any_timestamp = float(torch.from_numpy(timestamps).logsumexp(0))
        # Hosts drop a segment that has no end, so the text may not stop within one.
        would_stop = not has_closed and others.argmax() == self.end_of_text
        if any_timestamp > (BANNED_BELOW if would_stop else others.max()):
            others[:] = -np.inf
