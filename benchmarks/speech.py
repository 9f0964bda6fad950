"""Recordings that espeak-ng speaks."""

import io
import subprocess
import wave

import numpy as np
from numpy.typing import NDArray

RATE = 16000
"""Samples a second, as Whisper takes them. No program under test then has to resample."""
SENTENCES = (
    "The train leaves the station at seven in the morning.",
    "Please call me back before the meeting starts.",
    "We walked along the river until it began to rain.",
    "My sister is reading a book about the history of music.",
    "The doctor said that he should drink more water.",
    "There is a small garden behind the old church.",
    "They opened a new restaurant in the middle of the city.",
    "I would like to know how much this computer costs.",
    "The children were playing football in the park.",
    "You can find the answer on the last page.",
    "Our company will move to a larger office next year.",
    "She forgot her keys on the kitchen table.",
)

Samples = NDArray[np.int16]


def spoken(text: str, voice: str = "en-us") -> Samples:
    """It raises FileNotFoundError without espeak-ng."""
    command = ["espeak-ng", "-v", voice, "-s", "145", "--stdout", text]
    with wave.open(io.BytesIO(subprocess.run(command, check=True, capture_output=True).stdout)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        length = len(samples) * RATE // file.getframerate()
    resampled = np.fft.irfft(np.fft.rfft(samples), length) * length / len(samples)
    return np.array(0.9 * resampled, np.int16)  # which leaves room for any overshoot


def passage(first: int, count: int) -> str:
    """That many of the sentences, round and round."""
    return " ".join(SENTENCES[index % len(SENTENCES)] for index in range(first, first + count))


def as_wav(samples: Samples, rate: int = RATE) -> bytes:
    """A file of one channel."""
    contents = io.BytesIO()
    with wave.open(contents, "wb") as file:
        file.setparams((1, samples.itemsize, rate, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    return contents.getvalue()
